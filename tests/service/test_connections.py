"""These tests check what HTTP clients may do on a connection."""

from harness.calls import (
    SMALL,
    assert_small_answer,
    connection,
    head,
    pack,
    read_response,
    sample,
)


def test_expect_100_continue(server_url):
    body = pack(SMALL)
    with connection(server_url, head("/maxpool2d", len(body), extra="Expect: 100-continue\r\n")) as peer:
        assert peer.recv(100).startswith(b"HTTP/1.1 100 ")
        peer.sendall(body)
        assert_small_answer(read_response(peer))


def test_an_offer_of_http2_is_declined_and_the_body_kept(server_url):
    body, offer = pack(SMALL), "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with connection(server_url) as peer:
        for _ in range(2):
            peer.sendall(head("/maxpool2d", len(body), extra=offer) + body)
            assert_small_answer(read_response(peer))


def test_a_request_sent_close_behind_a_large_one(server_url):
    large, small = pack({"input": sample((1, 4, 512, 512)), "kernel_size": 512}), pack(SMALL)
    both = (
        head("/maxpool2d", len(large)) + large + head("/maxpool2d", len(small), extra="Connection: close\r\n") + small
    )
    with connection(server_url, both) as peer, peer.makefile("rb") as replies:
        assert replies.read().count(b"HTTP/1.1 200 OK") == 2
