package packet

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSegmentsEqualPacketsBuiltOneByOne(t *testing.T) {
	const ack, psh, fin, cwr = 0x10, 0x08, 0x01, 0x80
	r := seeded()
	var s Splitter
	for i := range 200 {
		src, dst, protocol, typ, extra := source4, dest4, uint8(protoTCP), uint8(GSOTCP4), []byte(nil)
		switch i % 4 {
		case 1:
			extra = []byte{0x94, 4, 0, 0}
		case 2:
			src, dst, typ = source6, dest6, GSOTCP6
		case 3:
			src, dst, typ, protocol, extra = source6, dest6, GSOTCP6, protoDestOptions, extension(protoTCP, 2)
		}
		size := 8 + r.IntN(1500)
		length := []int{r.IntN(8 * size), size * r.IntN(4)}[r.IntN(2)]
		if i < 4 {
			size, length = 1448, 65400
		}
		payload, sequence := randomBytes(r, length), -uint32(r.IntN(5000))
		segment := tcp(src, dst, sequence, ack|psh|fin|cwr, payload)
		pkt := ip(src, dst, protocol, extra, segment)
		start := len(pkt) - len(segment)
		o := Offload{FlagPartial, typ | GSOECN, 0, uint16(size), uint16(start), 16}

		before := slices.Clone(pkt)
		if !s.Segment(o, pkt) {
			t.Fatalf("case %d was refused", i)
		}
		pieces := drain(&s, o.WireLen(pkt))
		if len(pieces) != max(1, (length+size-1)/size) || len(pieces) != o.Segments(pkt) || len(pieces[0]) != o.WireLen(pkt) {
			t.Fatalf("case %d: %d bytes in segments of %d made %d", i, length, size, len(pieces))
		}
		for n, got := range pieces {
			flags := uint8(ack)
			if n == 0 {
				flags |= cwr
			}
			if n == len(pieces)-1 {
				flags |= psh | fin
			}
			body := tcp(src, dst, sequence+uint32(n*size), flags, payload[n*size:min(length, (n+1)*size)])
			be.PutUint16(body[16:], ^naiveSum(body))
			want := ip(src, dst, protocol, extra, body)
			if src.Is4() {
				be.PutUint16(want[4:], be.Uint16(pkt[4:])+uint16(n))
				copy(want[10:12], got[10:])
			}
			checkIP(t, got)
			if !bytes.Equal(got, want) {
				t.Fatalf("case %d, segment %d:\n got % x\nwant % x", i, n, got[:start+32], want[:start+32])
			}
		}
		if !bytes.Equal(pkt, before) {
			t.Fatalf("case %d: the original changed", i)
		}
	}
}

func TestDatagramsEqualPacketsBuiltOneByOne(t *testing.T) {
	r := seeded()
	var s Splitter
	for i := range 100 {
		src, dst := source4, dest4
		if i%2 == 1 {
			src, dst = source6, dest6
		}
		size := 1 + r.IntN(1+i*i/8)
		payload := randomBytes(r, 1+r.IntN(40*size))
		o, pkt := offloadedUDP(src, dst, payload, size)
		if !s.Segment(o, pkt) {
			t.Fatalf("case %d was refused", i)
		}
		pieces, parts := drain(&s, o.WireLen(pkt)), slices.Collect(slices.Chunk(payload, size))
		if len(pieces) != len(parts) || o.Segments(pkt) != len(parts) {
			t.Fatalf("case %d: %d datagrams, want %d", i, len(pieces), len(parts))
		}
		for n, got := range pieces {
			alone, want := offloadedUDP(src, dst, parts[n], size)
			FinishChecksum(alone, want)
			if src.Is4() {
				be.PutUint16(want[4:], be.Uint16(pkt[4:])+uint16(n))
				copy(want[10:12], got[10:])
			}
			checkIP(t, got)
			if !bytes.Equal(got, want) {
				t.Fatalf("case %d, datagram %d:\n got % x\nwant % x", i, n, got, want)
			}
		}
	}
}

// fragmentTwice cuts pkt for one link, and the pieces again for another.
func fragmentTwice(t *testing.T, r *rand.Rand, pkt []byte) (pieces [][]byte) {
	t.Helper()
	var s Splitter
	fragment := func(pkt []byte, mtu int, id uint32) [][]byte {
		if !s.Fragment(pkt, mtu, id) {
			t.Fatalf("%d bytes were refused for MTU %d", len(pkt), mtu)
		}
		pieces := drain(&s, mtu)
		if len(pieces) > 1 && len(pieces[0]) <= mtu-8 {
			t.Fatalf("a fragment fills only %d bytes of %d", len(pieces[0]), mtu)
		}
		return pieces
	}
	for _, piece := range fragment(pkt, 100+r.IntN(1900), 0x01020304) {
		pieces = append(pieces, fragment(piece, 100+r.IntN(1900), 0xbad)...)
	}
	return pieces
}

func TestIPv4FragmentsReassemble(t *testing.T) {
	// Router Alert is copied into every fragment, and Record Route is not.
	first, later := []byte{7, 7, 4, 0, 0, 0, 0, 0x94, 4, 0, 0, 0}, []byte{1, 1, 1, 1, 1, 1, 1, 0x94, 4, 0, 0, 0}
	r := seeded()
	for i := range 100 {
		options := len(first) * (i % 2)
		payload := randomBytes(r, 2000+r.IntN(4000))
		if i < 2 {
			payload = randomBytes(r, 65535-20-options)
		}
		pkt := ip(source4, dest4, protoUDP, first[:options], payload)
		pieces := fragmentTwice(t, r, pkt)
		var whole []byte
		for n, piece := range pieces {
			checkIP(t, piece)
			field, wantOptions := be.Uint16(piece[6:]), later
			if n == 0 {
				wantOptions = first
			}
			if 8*int(field&0x1fff) != len(whole) || (field&0x2000 != 0) != (n < len(pieces)-1) ||
				!bytes.Equal(piece[4:6], pkt[4:6]) || !bytes.Equal(piece[12:20], pkt[12:20]) ||
				!bytes.Equal(piece[20:20+options], wantOptions[:options]) {
				t.Fatalf("case %d, fragment %d after %d bytes: % x", i, n, len(whole), piece[:20+options])
			}
			whole = append(whole, piece[20+options:]...)
		}
		if !bytes.Equal(whole, payload) {
			t.Fatalf("case %d: the payload changed", i)
		}
	}
}

func TestIPv6FragmentsReassemble(t *testing.T) {
	r := seeded()
	for _, test := range []struct {
		first   uint8
		headers []byte
		link    int // the field that comes to name the fragment header
		at      int // where that header goes
	}{
		{protoUDP, nil, 6, 40},
		{protoDestOptions, extension(protoUDP, 1), 6, 40},
		{protoHopByHop, slices.Concat(extension(protoDestOptions, 2), extension(protoUDP, 1)), 40, 56},
		{protoDestOptions, slices.Concat(extension(protoRouting, 1), extension(protoDestOptions, 3), extension(protoUDP, 1)), 48, 72},
	} {
		t.Run(fmt.Sprint(test.first, "+", len(test.headers)), func(t *testing.T) {
			for i := range 25 {
				length := 2000 + r.IntN(4000)
				if i == 0 {
					length = 65535 - len(test.headers)
				}
				pkt := ip(source6, dest6, test.first, test.headers, randomBytes(r, length))
				repeated := with(pkt[:test.at], test.link, protoFragment)
				pieces := fragmentTwice(t, r, pkt)
				var whole []byte
				for n, piece := range pieces {
					checkIP(t, piece)
					want := []byte{pkt[test.link], 0, byte(len(whole) >> 8), byte(len(whole)), 1, 2, 3, 4}
					if n < len(pieces)-1 {
						want[3] |= 1
					}
					if len(whole)%8 != 0 || !bytes.Equal(piece[6:test.at+8], slices.Concat(repeated[6:], want)) {
						t.Fatalf("fragment %d after %d bytes: % x", n, len(whole), piece[:test.at+8])
					}
					whole = append(whole, piece[test.at+8:]...)
				}
				if !bytes.Equal(whole, pkt[test.at:]) {
					t.Fatal("the payload changed")
				}
			}
		})
	}
}

func TestSplitterEdges(t *testing.T) {
	o, v4 := offloaded(source4, dest4, 100, 16)
	_, v6 := offloaded(source6, dest6, 100, 16)
	var s Splitter
	if len(drain(&s, 1500)) != 0 {
		t.Error("the zero value yields packets")
	}
	s.Fragment(append(slices.Clone(v6), 0, 0), len(v6), 1)
	if got := drain(&s, 1500); len(got) != 1 || !bytes.Equal(got[0], v6) {
		t.Errorf("a packet that fits became % x", got)
	}
	for name, start := range map[string]func() bool{
		"no room after the IPv4 header":     func() bool { return s.Fragment(v4, 27, 1) },
		"no room after the fragment header": func() bool { return s.Fragment(v6, 55, 1) },
		"a negative MTU":                    func() bool { return s.Fragment(v4, -1, 1) },
		"offsets beyond 64 KiB":             func() bool { return s.Fragment(with(v4, 6, 0x1f, 0xff), 68, 1) },
		"a packet cut short":                func() bool { return s.Fragment(v4[:100], 68, 1) },
		"a packet that is not offloaded":    func() bool { return s.Segment(Offload{}, v4) },
	} {
		s.Segment(o, v4) // what was under way must not survive a refusal
		if start() || len(drain(&s, 1500)) != 0 {
			t.Errorf("%s: not refused", name)
		}
	}
	if !s.Segment(o, v4) || s.Next(make([]byte, o.WireLen(v4)-1)) != 0 || len(drain(&s, 1500)) != 0 {
		t.Error("a short buffer did not end the split")
	}
}
