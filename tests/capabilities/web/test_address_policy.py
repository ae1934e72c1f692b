"""The address rule as a function. Nothing here connects to anything."""

import pytest

from tierline.capabilities.web.address_policy import IPAddressPolicy

PUBLIC = ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808", "2002:808:808::1"]
OTHERS = [
    *("0.0.0.0", "0.1.2.3", "10.0.0.1", "100.64.0.1", "127.9.9.9", "169.254.169.254", "172.31.0.1", "192.168.0.1"),
    *("168.63.129.16", "192.0.0.192", "192.0.2.1", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
    *("::", "::1", "fe80::1%eth0", "fec0::1", "fd00::1", "ff0e::1", "2001:db8::1", "3fff::1", "2001::1"),
    *("::ffff:10.0.0.1", "::ffff:6440:1", "::10.0.0.1", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::1"),
]


def admitted(allowed, addresses):
    return list(filter(IPAddressPolicy(allowed).allows_address, addresses))


def test_only_public_addresses_are_admitted_unless_all_are_allowed():
    assert admitted(False, PUBLIC + OTHERS) == admitted([], PUBLIC + OTHERS) == PUBLIC
    assert admitted(True, PUBLIC + OTHERS) == PUBLIC + OTHERS


def test_what_is_not_plainly_an_address_is_not_admitted():
    assert admitted(False, ["010.8.8.8", "134744072", "8.8", "example.com", ""]) == []


def test_a_list_adds_its_addresses_and_networks_and_no_more():
    allowed = ["10.0.0.0/24", "192.168.0.1", "fd00::/8", "wiki.example.com"]

    assert admitted(allowed, PUBLIC + OTHERS) == [*PUBLIC, "10.0.0.1", "192.168.0.1", "fd00::1", "::ffff:10.0.0.1"]


def test_an_allowed_host_is_matched_whole():
    hosts = ["wiki.example.com", "WIKI.example.com.", "xn--bro-hoa", "a.wiki.example.com", "wiki.example.com.au", ""]

    assert list(filter(IPAddressPolicy(["Wiki.Example.com", "büro"]).allows_host, hosts)) == hosts[:3]


@pytest.mark.parametrize("allowed", ["wiki", ["http://wiki"], ["wiki:80"], ["*.corp"], ["10.0.0.1/8"], ["10.1"], [""]])
def test_an_entry_that_would_never_match_is_an_error(allowed):
    with pytest.raises(ValueError, match="allow_private"):
        IPAddressPolicy(allowed)
