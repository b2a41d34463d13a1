"""Addresses of hosts and interfaces. Standard library only."""

import fcntl
import ipaddress
import socket
import struct
import sys

from kvferry_deploy.status import DeployError

_SIOCGIFADDR = 0x8915


def interface_address(interface: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            names = ", ".join(name for _, name in socket.if_nameindex())
            raise DeployError(
                f"{socket.gethostname()} has no IPv4 address on an interface named {interface}. "
                f"Set `interface` in the site file to one of: {names}."
            ) from None
    return socket.inet_ntoa(reply[20:24])


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def reachable_address(host: str) -> str:
    """`host` as an address. Debian gives a host's own name a loopback address, which is no use."""
    if is_address(host):
        return host
    fix = "Give the host an `address` in the site file."
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        raise DeployError(f"the host name {host} does not resolve. {fix}") from None
    for address in (str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])):
        if host == "localhost" or not ipaddress.ip_address(address).is_loopback:
            return address
    raise DeployError(f"{host} resolves to loopback, where other hosts cannot reach it. {fix}")


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


if __name__ == "__main__":
    try:
        print(interface_address(sys.argv[1]))
    except DeployError as error:
        sys.exit(str(error))
