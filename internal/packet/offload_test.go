package packet

import (
	"bytes"
	"slices"
	"testing"
)

func TestOffloadOnTheWire(t *testing.T) {
	raw := []byte{0x01, 0x81, 0x34, 0x00, 0xa8, 0x05, 0x14, 0x00, 0x10, 0x00}
	want := Offload{Flags: FlagPartial, GSOType: GSOTCP4 | GSOECN, HeaderLen: 52, SegmentSize: 1448, ChecksumStart: 20, ChecksumOffset: 16}
	if got := ParseOffload(raw); got != want || !got.Segmented() || !got.Partial() {
		t.Errorf("parsed %+v", got)
	}
	got := make([]byte, OffloadLen)
	want.Put(got)
	if !bytes.Equal(got, raw) {
		t.Errorf("wrote % x", got)
	}
	if _, ok := ParseOffload(make([]byte, OffloadLen-1)).Validate(ip(source4, dest4, protoUDP, nil, nil)); ok {
		t.Error("a short header is valid")
	}
}

func TestValidateAccepts(t *testing.T) {
	o4, v4 := offloaded(source4, dest4, 5000, 1448)
	o6, v6 := offloaded(source6, dest6, 5000, 1428)
	_, single := offloaded(source4, dest4, 1448, 1448)
	tunnel := ip(source4, dest4, protoUDP, nil, make([]byte, 2000))
	partial := func(start, offset, headerLen uint16) Offload {
		return Offload{Flags: FlagPartial, HeaderLen: headerLen, ChecksumStart: start, ChecksumOffset: offset}
	}
	withHeaderLen := func(o Offload, n uint16) Offload { o.HeaderLen = n; return o }
	for name, test := range map[string]struct {
		o, want Offload
		pkt     []byte
	}{
		"plain and large":      {Offload{}, Offload{HeaderLen: 128}, v4},
		"plain and small":      {Offload{}, Offload{HeaderLen: 20}, ip(source4, dest4, protoUDP, nil, nil)},
		"unused fields go":     {Offload{FlagDataValid, GSONone, 60000, 1, 2, 3}, Offload{HeaderLen: 128}, v4},
		"TSO, IPv4":            {withHeaderLen(o4, 60000), withHeaderLen(o4, 52), v4},
		"TSO, IPv6":            {o6, withHeaderLen(o6, 72), v6},
		"one segment is plain": {o4, partial(20, 16, 128), single},
		"inside VXLAN":         {partial(70, 16, 0), partial(70, 16, 128), tunnel},
		"at the very end":      {partial(2000, 18, 0), partial(2000, 18, 2020), tunnel},
	} {
		if got, ok := test.o.Validate(test.pkt); !ok || got != test.want {
			t.Errorf("%s: got %+v, %v", name, got, ok)
		}
	}
}

func TestValidateRefuses(t *testing.T) {
	good, v4 := offloaded(source4, dest4, 5000, 1448)
	for name, spoil := range map[string]func(*Offload){
		"unknown flag":             func(o *Offload) { o.Flags |= 4 },
		"UDP fragmentation":        func(o *Offload) { o.GSOType = 3 },
		"UDP segmentation of TCP":  func(o *Offload) { o.GSOType = 5 },
		"ECN alone":                func(o *Offload) { o.GSOType = GSOECN },
		"the other family":         func(o *Offload) { o.GSOType = GSOTCP6 },
		"TSO with a full checksum": func(o *Offload) { o.Flags = 0 },
		"no segment size":          func(o *Offload) { o.SegmentSize = 0 },
		"tiny segments":            func(o *Offload) { o.SegmentSize = 7 },
		"TSO past the TCP header":  func(o *Offload) { o.ChecksumStart = 24 },
		"TSO with UDP's offset":    func(o *Offload) { o.ChecksumOffset = 6 },
		"start in the IP header":   func(o *Offload) { o.GSOType, o.ChecksumStart = GSONone, 19 },
		"a byte past the end":      func(o *Offload) { o.GSOType, o.ChecksumOffset = GSONone, 5031 },
		"offsets that wrap":        func(o *Offload) { o.GSOType, o.ChecksumOffset = GSONone, 0xfff0 },
	} {
		o := good
		spoil(&o)
		if got, ok := o.Validate(v4); ok {
			t.Errorf("%s: accepted as %+v", name, got)
		}
	}
	for name, pkt := range map[string][]byte{
		"not IP":                  with(v4, 0, 0),
		"not TCP":                 with(v4, 9, protoUDP),
		"a fragment":              with(v4, 6, 0x20),
		"padding":                 append(slices.Clone(v4), 0),
		"TCP header too short":    with(v4, 32, 4<<4),
		"TCP header past the end": ip(source4, dest4, protoTCP, nil, v4[20:48]),
	} {
		if got, ok := good.Validate(pkt); ok {
			t.Errorf("%s: accepted as %+v", name, got)
		}
	}
}

func TestValidateUDPSegmentation(t *testing.T) {
	good, pkt := offloadedUDP(source4, dest4, make([]byte, 10*MaxUDPSegments), 10)
	want := good
	want.HeaderLen = 28
	if got, ok := good.Validate(pkt); !ok || got != want {
		t.Errorf("got %+v, %v", got, ok)
	}
	for name, spoil := range map[string]func(*Offload){
		"too many datagrams": func(o *Offload) { o.SegmentSize = 9 },
		"no segment size":    func(o *Offload) { o.SegmentSize = 0 },
		"a full checksum":    func(o *Offload) { o.Flags = 0 },
		"TCP's offset":       func(o *Offload) { o.ChecksumOffset = 16 },
		"TCP's ECN flag":     func(o *Offload) { o.GSOType |= GSOECN },
	} {
		o := good
		spoil(&o)
		if got, ok := o.Validate(pkt); ok {
			t.Errorf("%s: accepted as %+v", name, got)
		}
	}
	if got, ok := good.Validate(with(pkt, 24, 0, 18)); ok {
		t.Errorf("a wrong UDP length was accepted as %+v", got)
	}
}

func TestFinishChecksum(t *testing.T) {
	r := seeded()
	o := Offload{Flags: FlagPartial, ChecksumStart: 20, ChecksumOffset: 16}
	for n := range 200 {
		pkt := ip(source4, dest4, protoTCP, nil, tcp(source4, dest4, r.Uint32(), 0x10, randomBytes(r, n)))
		if !FinishChecksum(o, pkt) || naiveSum(pseudo(source4, dest4, protoTCP, len(pkt)-20), pkt[20:]) != 0xffff {
			t.Fatalf("wrong checksum with %d bytes of data", n)
		}
	}

	udp := ip(source4, dest4, protoUDP, nil, []byte{0xff, 0xff, 0, 0, 0, 0, 0, 0})
	before := slices.Clone(udp)
	if !FinishChecksum(Offload{ChecksumStart: 20}, udp) || FinishChecksum(o, udp) || !bytes.Equal(udp, before) {
		t.Error("a packet with no partial checksum, or too short for one, was not left alone")
	}
	o.ChecksumOffset = 6
	if !FinishChecksum(o, udp) || be.Uint16(udp[26:]) != 0xffff {
		t.Errorf("a checksum of zero was written as % x", udp[26:])
	}
}

func FuzzOffload(f *testing.F) {
	add := func(o Offload, pkt []byte) {
		header := make([]byte, OffloadLen)
		o.Put(header)
		f.Add(header, pkt)
	}
	add(offloaded(source4, dest4, 50, 16))
	add(offloaded(source6, dest6, 50, 16))
	add(offloadedUDP(source4, dest4, make([]byte, 50), 16))
	add(offloadedUDP(source6, dest6, make([]byte, 50), 16))
	f.Fuzz(func(t *testing.T, header, pkt []byte) {
		o := ParseOffload(header)
		wireLen, segments := o.WireLen(pkt), o.Segments(pkt)
		finished := FinishChecksum(o, slices.Clone(pkt))
		var s Splitter
		started := s.Segment(o, pkt)
		pieces := drain(&s, wireLen)
		if started && len(pieces) != segments {
			t.Fatalf("%d segments, where %d were promised", len(pieces), segments)
		}
		for _, piece := range pieces {
			checkIP(t, piece)
		}

		safe, ok := o.Validate(pkt)
		if !ok {
			return
		}
		if again, ok := safe.Validate(pkt); !ok || again != safe {
			t.Fatalf("%+v became %+v, %v", safe, again, ok)
		}
		if !finished || started != o.Segmented() || safe.HeaderLen == 0 || int(safe.HeaderLen) > len(pkt) {
			t.Fatalf("%+v is valid but unusable", safe)
		}
	})
}
