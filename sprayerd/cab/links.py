"""URLs and QR codes of the cab page."""

import ipaddress
import sys
from urllib.parse import quote, urlsplit

import ifaddr
import segno

from sprayerd.config.cab import is_loopback


def build_links(url: str, listen: str, token: str | None) -> list[str]:
    """Return one URL per network. The token is in the fragment, which a browser never sends or logs."""
    address, parts = ipaddress.ip_address(listen), urlsplit(url)
    urls = []
    if address.is_unspecified:
        # ifaddr returns IPv4 as a string, and IPv6 as (address, flow info, scope ID).
        addresses = [
            entry.ip if isinstance(entry.ip, str) else entry.ip[0]
            for adapter in ifaddr.get_adapters()
            for entry in adapter.ips
        ]
        for ip in map(ipaddress.ip_address, addresses):
            if ip.version == address.version and not (ip.is_loopback or (ip.version == 6 and ip.is_link_local)):
                host = ip if ip.version == 4 else f"[{ip}]"
                urls.append(parts._replace(netloc=f"{host}:{parts.port}").geturl())
    return [base_url + (f"#token={quote(token, safe='')}" if token else "") for base_url in urls or [url]]


def print_links(
    url: str, listen: str, token: str | None, loopback_hint: str = 'set listen = "0.0.0.0" under [cab]'
) -> None:
    for link in build_links(url, listen, token):
        print(link)
        if not is_loopback(listen):
            segno.make_qr(link).terminal(compact=True)
    if is_loopback(listen):
        print(f"Only this computer can open it. For a phone, {loopback_hint}.", file=sys.stderr)
