import base64
import threading

import pytest

from nxd_generation.pictures import fetching, limits
from nxd_generation.pictures.fetching import Fetcher
from nxd_generation.pictures.limits import PictureError
from nxd_generation.pictures.settings import read_hosts
from nxd_generation.pictures.sources import read_source
from tests.pictures.drawn import hosting, noise, saved

DATA = saved(noise()) + b"\0"


def read(source, hosts=(), is_local=False):
    return read_source(source, Fetcher(read_hosts(hosts)), is_local)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
@pytest.mark.parametrize("header", ["data:image/jpeg;base64,", "DATA:;charset=utf-8;BASE64,"])
def test_a_data_url_is_read_as_tools_write_it(encode, header):
    assert read(header + encode(DATA).decode()) == read(header + encode(DATA).decode().rstrip("=\n")) == DATA


@pytest.mark.parametrize("url", ["data:image/png,SECRET", "data:;base64,b'SECRET'", "data:;base64,SECRETé", "SECRET"])
def test_a_bad_url_is_not_quoted(url):
    with pytest.raises(PictureError, match="data:image/jpeg;base64") as raised:
        read(url)
    assert "SECRET" not in str(raised.value)


def test_only_the_user_of_the_process_can_name_a_file(tmp_path):
    path = tmp_path / "a b.png"
    path.write_bytes(DATA)
    for source in (path, str(path), path.as_uri()):
        assert read(source, is_local=True) == DATA
        with pytest.raises(PictureError, match="never read"):
            read(source, ["localhost"])
    with pytest.raises(PictureError, match="directory"):
        read(tmp_path, is_local=True)


@pytest.fixture(scope="module")
def host():
    def redirect(target):
        return lambda handler: handler.reply(302, Location=target.format(port=handler.server.server_port))

    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
        while not threading.Event().wait(0.01):
            handler.wfile.write(b"a")

    pages = {
        "/a%20b.png?key=SECRET": DATA,
        "/moved": redirect("/a%20b.png?key=SECRET"),
        "/away": redirect("http://localhost:{port}/unlisted"),
        "/other": redirect("ftp://127.0.0.1:{port}/unlisted"),
        "/loop": redirect("/loop"),
        "/declared": lambda handler: handler.reply(200, Content_Length=10**9),
        "/long": bytes(10_001),
        "/drip": drip,
    }
    with hosting(pages) as running:
        yield running


def test_a_listed_host_is_fetched_from(host):
    url, _ = host
    assert read(f"{url}/a b.png?key=SECRET", ["127.0.0.1"]) == read(f"{url}/moved", ["127.0.0.1"]) == DATA


@pytest.mark.parametrize(
    ("url", "hosts", "said"),
    [
        ("http://127.0.0.1:{port}/unlisted", [], "allowed_media_domains"),
        ("http://127.0.0.1:{port}/unlisted", ["localhost", "0.0.1", "127.0.0"], "allowed_media_domains"),
        ("http://localhost@127.0.0.1:{port}/unlisted", ["localhost", "127.0.0.1"], "no user"),
        ("http://127.0.0.1:{port}/away", ["127.0.0.1"], "redirects to the host 'localhost'"),
        ("http://127.0.0.1:{port}/other", ["127.0.0.1"], "http or https"),
        ("http://127.0.0.1:{port}/loop", ["127.0.0.1"], "more than 3 times"),
        ("http://127.0.0.1:{port}/gone?key=SECRET", ["127.0.0.1"], "answered 404"),
        ("http://127.0.0.1:{port}/declared", ["127.0.0.1"], "larger than"),
        ("http://127.0.0.1:{port}/long", ["127.0.0.1"], "larger than"),
        ("https://127.0.0.1:{port}/SECRET", ["127.0.0.1"], "could not be fetched"),
        ("http://127.0.0.1:SECRET/", ["127.0.0.1"], "could not be fetched"),
        ("http://[::1/SECRET", [], "not valid"),
    ],
)
def test_any_other_fetch_is_refused(host, monkeypatch, url, hosts, said):
    own_url, asked = host
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    with pytest.raises(PictureError, match=said) as raised:
        read(url.format(port=own_url.rpartition(":")[2]), hosts)
    assert "/unlisted" not in asked and "SECRET" not in str(raised.value)


def test_a_host_that_drips_bytes_is_cut_off(host, monkeypatch):
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.1)
    with pytest.raises(PictureError, match="did not arrive"):
        read(f"{host[0]}/drip", ["127.0.0.1"])


def test_only_whole_hosts_can_be_listed():
    assert read_hosts(["LocalHost", "[::1]"]) == ("localhost", "::1")
    for name in ("*", "*.localhost", "http://localhost", "localhost:80", "localhost,127.0.0.1"):
        with pytest.raises(ValueError, match="whole names"):
            read_hosts([name])
