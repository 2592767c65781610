import pytest

from tests.speed.senders import SourceReader


@pytest.fixture
def start_reader():
    """Return a factory that reads a source with the daemon's reader thread until the test ends."""
    readers = []

    def create_reader(table, **options):
        readers.append(SourceReader(table, **options))
        return readers[-1]

    yield create_reader
    for reader in readers:
        reader.close()
