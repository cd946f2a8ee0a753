package packet

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// part is a packet as the host hands it over.
type part struct {
	offload Offload
	bytes   []byte
}

// stream builds successive packets with so many bytes of payload each.
func stream(r *rand.Rand, src, dst netip.Addr, size int, payloads ...int) (parts []part) {
	sequence, id := -uint32(r.IntN(2*payloads[0]+1)), -uint16(r.IntN(4)) // both often wrap round
	for _, payload := range payloads {
		o, _ := offloaded(src, dst, payload, size)
		if payload <= size {
			o.GSOType, o.SegmentSize = GSONone, 0
		}
		pkt := ip(src, dst, protoTCP, nil, tcp(src, dst, sequence, tcpACK, randomBytes(r, payload)))
		if src.Is4() {
			be.PutUint16(pkt[ipv4ID:], id)
			sealIPv4(pkt, ipv4Len)
		}
		parts = append(parts, part{o, pkt})
		sequence, id = sequence+uint32(payload), id+uint16(o.Segments(pkt))
	}
	return parts
}

// onWire returns the finished segments, without PSH.
func (p part) onWire() [][]byte {
	pkt := bytes.Clone(p.bytes)
	pkt[int(p.offload.ChecksumStart)+tcpFlags] &^= tcpPSH
	o := p.offload
	if !o.Segmented() {
		o.GSOType, o.SegmentSize = GSOTCP4, 0xffff
		if pkt[0]>>4 == 6 {
			o.GSOType = GSOTCP6
		}
	}
	var s Splitter
	s.Segment(o, pkt)
	return drain(&s, len(pkt))
}

// coalesce checks that Coalesce either changes nothing or keeps every segment as it was.
func coalesce(t *testing.T, first, next part, room int) (part, bool) {
	t.Helper()
	buffer := append(make([]byte, 0, len(first.bytes)+room), first.bytes...)
	o, whole, ok := Coalesce(first.offload, buffer, next.offload, next.bytes)
	if !ok {
		if !bytes.Equal(buffer, first.bytes) {
			t.Fatal("a refusal changed the first packet")
		}
		return part{}, false
	}
	if _, valid := o.Validate(whole); !valid && first.offload.Flags|next.offload.Flags == FlagPartial || &whole[0] != &buffer[0] {
		t.Fatalf("%+v is invalid, or has moved", o)
	}
	got, want := part{o, whole}.onWire(), append(first.onWire(), next.onWire()...)
	if len(got) == 0 || len(got) != len(want) {
		t.Fatalf("%d segments became %d", len(want), len(got))
	}
	// A damaged checksum in next is not carried over.
	at := int(o.ChecksumStart) + tcpChecksum
	for i := range got {
		if !bytes.Equal(got[i][:at], want[i][:at]) || !bytes.Equal(got[i][at+2:], want[i][at+2:]) {
			t.Fatalf("segment %d:\n% x\nwant\n% x", i, got[i], want[i])
		}
	}
	return part{o, whole}, true
}

var families = [][2]netip.Addr{
	{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")},
	{netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")},
}

func TestCoalescedPacketsAreCutIntoTheSameSegments(t *testing.T) {
	r := seeded()
	for i := range 500 {
		ends, size := families[i%2], minSegmentSize+r.IntN(1500)
		first, second := 1+r.IntN(8), 1+r.IntN(8)
		parts := stream(r, ends[0], ends[1], size, first*size, max(second, 3-first)*size, 1+r.IntN(4*size))
		pushed := r.IntN(len(parts))
		parts[pushed].bytes[int(parts[0].offload.ChecksumStart)+tcpFlags] |= tcpPSH
		whole, want := parts[0], parts[0].onWire()
		for _, next := range parts[1:] {
			var ok bool
			if whole, ok = coalesce(t, whole, next, len(next.bytes)); !ok {
				t.Fatalf("case %d was refused", i)
			}
			want = append(want, next.onWire()...)
		}
		if !slices.EqualFunc(whole.onWire(), want, bytes.Equal) || whole.bytes[int(whole.offload.ChecksumStart)+tcpFlags]&tcpPSH == 0 {
			t.Fatalf("case %d has other checksums, or lost PSH", i)
		}
	}
}

func TestCoalesceNoticesEveryBitOfTheHeaders(t *testing.T) {
	for _, ends := range families {
		parts := stream(seeded(), ends[0], ends[1], 100, 200, 200)
		transport := int(parts[0].offload.ChecksumStart)
		for bit := range 8 * (len(parts[1].bytes) - 200) {
			at, mask := bit/8, byte(1)<<(bit%8)
			next := part{parts[1].offload, with(parts[1].bytes, at, parts[1].bytes[at]^mask)}
			free := at&^1 == transport+tcpChecksum || ends[0].Is4() && at&^1 == ipv4Checksum ||
				at == transport+tcpFlags && mask == tcpPSH
			if _, ok := coalesce(t, parts[0], next, 200); ok != free {
				t.Errorf("%v, with %#02x changed in byte %d: joined %t", ends[0], mask, at, ok)
			}
		}
	}
}

func TestCoalesceRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		first, next, room int
		change            func(next *Offload)
	}{
		"after a short segment":  {first: 250, next: 200, room: 200},
		"two single segments":    {first: 100, next: 100, room: 200},
		"a bare acknowledgement": {first: 200, next: 0, room: 200},
		"no room":                {first: 200, next: 200, room: 199},
		"more than IP can hold":  {first: 40000, next: 25500, room: 30000},
		"another segment size":   {200, 200, 200, func(o *Offload) { o.SegmentSize = 50 }},
		"one large segment":      {200, 200, 200, func(o *Offload) { o.GSOType = GSONone }},
		"a finished checksum":    {200, 100, 200, func(o *Offload) { o.Flags = 0 }},
		"congestion signalled":   {200, 200, 200, func(o *Offload) { o.GSOType |= GSOECN }},
	} {
		for _, ends := range families {
			parts := stream(seeded(), ends[0], ends[1], 100, c.first, c.next)
			if c.change != nil {
				c.change(&parts[1].offload)
			}
			if _, ok := coalesce(t, parts[0], parts[1], c.room); ok {
				t.Errorf("%s, from %v: joined", name, ends[0])
			}
		}
	}
}

func FuzzCoalesce(f *testing.F) {
	record := func(p part) []byte {
		b := append(make([]byte, OffloadLen), p.bytes...)
		p.offload.Put(b)
		return b
	}
	for _, ends := range families {
		parts := stream(seeded(), ends[0], ends[1], 10, 20, 15)
		f.Add(record(parts[0]), record(parts[1]))
	}
	f.Fuzz(func(t *testing.T, first, next []byte) {
		if min(len(first), len(next)) >= OffloadLen {
			coalesce(t, part{ParseOffload(first), first[OffloadLen:]}, part{ParseOffload(next), next[OffloadLen:]}, len(next))
		}
	})
}
