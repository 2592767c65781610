"""A minimal RTSP server on loopback that streams MPEG-4 video to FFmpeg over TCP."""

import re
import socket
import struct
import threading
import time
from contextlib import suppress

SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 MP4V-ES/90000\r\n"


class RtspServer:
    def __init__(self, elementary_stream, fps):
        header, *packets = re.split(b"(?=\x00\x00\x01\xb6)", elementary_stream)
        self._frames, self._fps = [header + packets[0], *packets[1:]], fps
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"rtsp://127.0.0.1:{self._listener.getsockname()[1]}/field"
        threading.Thread(target=self._serve_client, daemon=True).start()

    def _serve_client(self):
        with suppress(OSError), self._listener, self._listener.accept()[0] as client:
            while request := client.recv(4096).decode():
                headers, body = "Session: 1\r\n", ""
                if request.startswith("DESCRIBE"):
                    headers, body = f"Content-Type: application/sdp\r\nContent-Length: {len(SDP)}\r\n", SDP
                elif request.startswith("SETUP"):
                    headers += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                sequence = re.search(r"CSeq: (\d+)", request)[1]
                client.sendall(f"RTSP/1.0 200 OK\r\nCSeq: {sequence}\r\n{headers}\r\n{body}".encode())
                if request.startswith("PLAY"):
                    return self._send_stream(client)
        return None

    def _send_stream(self, client):
        for index, frame in enumerate(self._frames):
            packet = struct.pack(">BBHII", 0x80, 0x80 | 96, index, index * 90000 // self._fps, 1) + frame
            client.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            time.sleep(1 / self._fps)
