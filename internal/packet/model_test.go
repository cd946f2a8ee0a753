package packet

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// The builders and checks here share no code or offsets with the package.

var (
	source4, dest4 = netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")
	source6, dest6 = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
)

func seeded() *rand.Rand { return rand.New(rand.NewPCG(4391, 4755)) }

func randomBytes(r *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(r.Uint32())
	}
	return b
}

// naiveSum is RFC 1071's sum, a byte at a time. It is 0xffff over data with a right checksum.
func naiveSum(parts ...[]byte) uint16 {
	var sum uint32
	for i, octet := range slices.Concat(parts...) {
		sum += uint32(octet) << (8 * (1 - i%2))
		sum = sum&0xffff + sum>>16
	}
	return uint16(sum)
}

func pseudo(src, dst netip.Addr, protocol uint8, length int) []byte {
	return slices.Concat(src.AsSlice(), dst.AsSlice(), []byte{0, protocol, byte(length >> 8), byte(length)})
}

// ip builds a packet of src's family. extra is IPv4 options, or IPv6 extension headers of
// which protocol names the first.
func ip(src, dst netip.Addr, protocol uint8, extra, payload []byte) []byte {
	if src.Is6() {
		n := len(extra) + len(payload)
		return slices.Concat([]byte{0x60, 0, 0, 0, byte(n >> 8), byte(n), protocol, 64}, src.AsSlice(), dst.AsSlice(), extra, payload)
	}
	header := 20 + len(extra)
	n := header + len(payload)
	pkt := slices.Concat([]byte{0x40 | byte(header/4), 0, byte(n >> 8), byte(n), 0xff, 0xfe, 0, 0, 64, protocol, 0, 0},
		src.AsSlice(), dst.AsSlice(), extra, payload)
	be.PutUint16(pkt[10:], ^naiveSum(pkt[:header]))
	return pkt
}

// extension builds an IPv6 options or routing header of 8*units bytes.
func extension(next uint8, units int) []byte {
	return append([]byte{next, byte(units - 1)}, make([]byte, 8*units-2)...)
}

// with returns a copy of pkt that has other bytes at an offset.
func with(pkt []byte, at int, b ...byte) []byte {
	pkt = slices.Clone(pkt)
	copy(pkt[at:], b)
	return pkt
}

// tcp builds a header with timestamps, and the checksum field as a kernel leaves it for offload.
func tcp(src, dst netip.Addr, sequence uint32, flags uint8, payload []byte) []byte {
	b := slices.Concat([]byte{
		0x9c, 0x40, 0x14, 0x51, 0, 0, 0, 0, 0, 0, 0, 7, 8 << 4, flags, 0x10, 0, 0, 0, 0, 0,
		1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2,
	}, payload)
	be.PutUint32(b[4:], sequence)
	be.PutUint16(b[16:], naiveSum(pseudo(src, dst, protoTCP, len(b))))
	return b
}

// offloaded builds a plain TSO packet.
func offloaded(src, dst netip.Addr, payload, size int) (Offload, []byte) {
	o := Offload{Flags: FlagPartial, GSOType: GSOTCP4, SegmentSize: uint16(size), ChecksumStart: 20, ChecksumOffset: 16}
	if src.Is6() {
		o.GSOType, o.ChecksumStart = GSOTCP6, 40
	}
	return o, ip(src, dst, protoTCP, nil, tcp(src, dst, 1, 0x10, make([]byte, payload)))
}

// offloadedUDP builds what a kernel makes of one send with UDP_SEGMENT.
func offloadedUDP(src, dst netip.Addr, payload []byte, size int) (Offload, []byte) {
	n := 8 + len(payload)
	b := slices.Concat([]byte{0x9c, 0x40, 0x14, 0x51, byte(n >> 8), byte(n), 0, 0}, payload)
	be.PutUint16(b[6:], naiveSum(pseudo(src, dst, protoUDP, n)))
	pkt := ip(src, dst, protoUDP, nil, b)
	return Offload{FlagPartial, GSOUDP, 0, uint16(size), uint16(len(pkt) - n), 6}, pkt
}

// drain collects what s yields into buffers of exactly room bytes, dirty as a reused one is.
func drain(s *Splitter, room int) (pieces [][]byte) {
	for {
		dst := bytes.Repeat([]byte{0xa5}, room)
		n := s.Next(dst)
		if n == 0 {
			return pieces
		}
		pieces = append(pieces, dst[:n])
	}
}

// checkIP checks a finished packet's length field and IPv4 header checksum.
func checkIP(t *testing.T, pkt []byte) {
	t.Helper()
	stated := 40 + int(be.Uint16(pkt[4:]))
	if pkt[0]>>4 == 4 {
		stated = int(be.Uint16(pkt[2:]))
		if header := pkt[:4*int(pkt[0]&15)]; naiveSum(header) != 0xffff {
			t.Fatalf("bad header checksum in % x", header)
		}
	}
	if stated != len(pkt) {
		t.Fatalf("a packet of %d bytes states %d", len(pkt), stated)
	}
}
