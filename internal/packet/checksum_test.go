package packet

import (
	"bytes"
	"math"
	"net/netip"
	"testing"
)

func TestChecksumOfRFC1071Example(t *testing.T) {
	if got := Checksum([]byte{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7}, 0); got != ^uint16(0xddf2) {
		t.Errorf("got %#04x", got)
	}
}

func TestChecksumMatchesModel(t *testing.T) {
	r := seeded()
	lengths := []int{65535, 65536}
	for n := range 400 {
		lengths = append(lengths, n)
	}
	for _, n := range lengths {
		unaligned := randomBytes(r, n+n%8)[n%8:]
		for _, b := range [][]byte{unaligned, make([]byte, n), bytes.Repeat([]byte{0xff}, n)} {
			for _, initial := range []uint32{0, r.Uint32(), math.MaxUint32} {
				if got, want := Checksum(b, initial), ^naiveSum(be.AppendUint32(nil, initial), b); got != want {
					t.Fatalf("%d bytes, initial %#x: got %#04x, want %#04x", n, initial, got, want)
				}
			}
		}
	}
}

func TestPseudoHeaderMatchesModel(t *testing.T) {
	r := seeded()
	for i := range 200 {
		size := []int{4, 16}[i%2]
		src, _ := netip.AddrFromSlice(randomBytes(r, size))
		dst, _ := netip.AddrFromSlice(randomBytes(r, size))
		length := r.IntN(65536)
		if got, want := Checksum(nil, PseudoHeader(src, dst, protoUDP, length)), ^naiveSum(pseudo(src, dst, protoUDP, length)); got != want {
			t.Fatalf("%v to %v, %d bytes: got %#04x, want %#04x", src, dst, length, got, want)
		}
	}
}

func BenchmarkChecksum(b *testing.B) {
	data := randomBytes(seeded(), 65520)
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		Checksum(data, 0)
	}
}
