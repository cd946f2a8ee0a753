package packet

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
)

func TestErrors(t *testing.T) {
	payload := randomBytes(seeded(), 3000)
	v4, v6 := ip(source4, dest4, protoUDP, nil, payload), ip(source6, dest6, protoUDP, nil, payload)
	multicast := ip(source6, netip.MustParseAddr("ff02::1"), protoUDP, nil, payload)
	echo4 := ip(source4, dest4, protoICMP, nil, []byte{8, 0, 0, 0, 1})
	echo6 := ip(source6, dest6, protoICMPv6, nil, []byte{128, 0, 0, 0, 1})
	tooBig := func(dst, pkt []byte) int { return TooBig(dst, pkt, 0x07fc) }
	for name, test := range map[string]struct {
		write    func(dst, pkt []byte) int
		pkt      []byte
		from, to netip.Addr
		header   []byte // without its checksum
		length   int
	}{
		"IPv4 too big":           {tooBig, v4, dest4, source4, []byte{3, 4, 0, 0, 0, 0, 0x07, 0xfc}, 576},
		"IPv4 first fragment":    {tooBig, with(v4, 6, 0x20), dest4, source4, []byte{3, 4, 0, 0, 0, 0, 0x07, 0xfc}, 576},
		"IPv4 unreachable":       {Unreachable, echo4, dest4, source4, []byte{3, 1, 0, 0, 0, 0, 0, 0}, 28 + len(echo4)},
		"IPv6 too big":           {tooBig, v6, dest6, source6, []byte{2, 0, 0, 0, 0, 0, 0x07, 0xfc}, 1280},
		"IPv6 multicast too big": {tooBig, multicast, source6, source6, []byte{2, 0, 0, 0, 0, 0, 0x07, 0xfc}, 1280},
		"IPv6 unreachable":       {Unreachable, echo6, dest6, source6, []byte{1, 3, 0, 0, 0, 0, 0, 0}, 48 + len(echo6)},
	} {
		t.Run(name, func(t *testing.T) {
			dst := bytes.Repeat([]byte{0xa5}, MaxErrorLen)
			reply := dst[:test.write(dst, test.pkt)]
			if len(reply) != test.length {
				t.Fatalf("%d bytes", len(reply))
			}
			checkIP(t, reply)
			want, icmp, covered := Header{test.from, test.to, protoICMP, false}, reply[20:], []byte(nil)
			if test.to.Is6() {
				want, icmp = Header{test.from, test.to, protoICMPv6, true}, reply[40:]
				covered = pseudo(test.from, test.to, protoICMPv6, len(icmp))
			}
			if got, _ := Parse(reply); got != want {
				t.Errorf("header %+v", got)
			}
			if naiveSum(covered, icmp) != 0xffff {
				t.Error("bad checksum")
			}
			if !bytes.Equal(with(icmp, 2, 0, 0), slices.Concat(test.header, test.pkt[:len(icmp)-8])) {
				t.Errorf("message % x", icmp)
			}
		})
	}
}

func TestForbiddenErrors(t *testing.T) {
	udp := func(src, dst string) []byte {
		return ip(netip.MustParseAddr(src), netip.MustParseAddr(dst), protoUDP, nil, make([]byte, 8))
	}
	dst := make([]byte, MaxErrorLen)
	for name, pkt := range map[string][]byte{
		"malformed":               {0x45},
		"IPv4 multicast":          udp("198.51.100.1", "224.0.0.1"),
		"IPv4 broadcast":          udp("198.51.100.1", "255.255.255.255"),
		"IPv4 unspecified source": udp("0.0.0.0", "198.51.100.2"),
		"IPv4 multicast source":   udp("224.0.0.1", "198.51.100.2"),
		"IPv4 later fragment":     with(udp("198.51.100.1", "198.51.100.2"), 6, 0, 1),
		"ICMP error":              ip(source4, dest4, protoICMP, nil, []byte{11, 0, 0, 0}),
		"ICMP without a type":     ip(source4, dest4, protoICMP, nil, nil),
		"IPv6 unspecified source": udp("::", "ff02::1"),
		"IPv6 later fragment":     ip(source6, dest6, protoFragment, []byte{protoUDP, 0, 0, 8, 0, 0, 0, 1}, make([]byte, 8)),
		"ICMPv6 error":            ip(source6, dest6, protoDestOptions, extension(protoICMPv6, 1), []byte{3, 0, 0, 0}),
		"ICMPv6 redirect":         ip(source6, dest6, protoICMPv6, nil, []byte{137, 0, 0, 0}),
	} {
		if TooBig(dst, pkt, 1280) != 0 || Unreachable(dst, pkt) != 0 {
			t.Errorf("%s drew an error", name)
		}
	}
	if Unreachable(dst, udp("2001:db8::1", "ff02::1")) != 0 {
		t.Error("IPv6 multicast drew an unreachable error")
	}
	if Unreachable(dst[:20], udp("198.51.100.1", "198.51.100.2")) != 0 {
		t.Error("an error was written to a short buffer")
	}
}
