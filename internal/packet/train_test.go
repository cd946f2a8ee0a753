package packet

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
)

// onTheWire returns the finished packets of a stream of so many bytes, cut to size.
func onTheWire(protocol uint8, src, dst netip.Addr, payload, size int) [][]byte {
	data := make([]byte, payload)
	for i := range data {
		data[i] = byte(i % 251)
	}
	o, pkt := offloadedUDP(src, dst, data, size)
	if protocol == protoTCP {
		o, pkt = offloaded(src, dst, payload, size)
		copy(pkt[len(pkt)-payload:], data)
	}
	var s Splitter
	s.Segment(o, pkt)
	return drain(&s, len(pkt))
}

// joinAll passes packets through one Train, and returns the records that the host would be given.
func joinAll(o Offload, packets [][]byte) (records [][]byte) {
	train, open := NewTrain(), false
	finish := func() {
		if open {
			record, _, _ := train.Finish()
			records, open = append(records, slices.Clone(record)), false
		}
	}
	for _, pkt := range packets {
		var c Candidate
		record := append(make([]byte, OffloadLen), pkt...)
		joinable := c.Examine(o, record, true)
		if open && train.Precedes(&c) && train.Add(&c) {
			continue
		}
		finish()
		if open = joinable; open {
			train.Start(&c)
		} else {
			o.Put(record)
			records = append(records, record)
		}
	}
	finish()
	return records
}

// cutAll does to records what a router does.
func cutAll(t *testing.T, records [][]byte) (packets [][]byte) {
	t.Helper()
	for _, record := range records {
		o, pkt := ParseOffload(record), record[OffloadLen:]
		if !o.Segmented() {
			packets = append(packets, pkt)
			continue
		}
		var s Splitter
		if safe, ok := o.Validate(pkt); !ok || safe != o || !s.Segment(o, pkt) {
			t.Fatalf("a train of %d bytes has the offload %+v", len(pkt), o)
		}
		checkIP(t, pkt)
		packets = append(packets, drain(&s, len(pkt))...)
	}
	return packets
}

func TestATrainUndoesSegmentation(t *testing.T) {
	for _, hosts := range [][2]netip.Addr{{source4, dest4}, {source6, dest6}} {
		for _, c := range []struct {
			protocol              uint8
			payload, size, writes int
		}{
			{protoTCP, 60001, 1999, 1}, {protoTCP, 100, 100, 1}, {protoTCP, 8000, 8, 1},
			{protoUDP, 64 * 64, 64, 1}, {protoUDP, 64*64 + 1, 64, 2}, {protoUDP, 3, 1, 1},
		} {
			packets := onTheWire(c.protocol, hosts[0], hosts[1], c.payload, c.size)
			records := joinAll(Offload{}, packets)
			if len(records) != c.writes || !slices.EqualFunc(cutAll(t, records), packets, bytes.Equal) {
				t.Errorf("%+v from %v: %d writes, or other packets", c, hosts[0], len(records))
			}
		}
	}
}

func TestATrainEndsAtTheLargestPacket(t *testing.T) {
	packets := onTheWire(protoUDP, source6, dest6, 4000, 4000)
	packets = slices.Repeat(packets, 17)
	if records := joinAll(Offload{}, packets); len(records) != 2 || !slices.EqualFunc(cutAll(t, records), packets, bytes.Equal) {
		t.Errorf("%d writes, or other packets", len(records))
	}
}

// repair makes the checksums of a TCP or UDP packet right, if it has the room for them.
func repair(pkt []byte) {
	l, ok := measure(pkt)
	if !ok {
		return
	}
	if !l.ipv6 {
		sealIPv4(pkt[:l.length], l.transport)
	}
	h, _ := Parse(pkt)
	upper := pkt[l.transport:l.length]
	if at := map[uint8]int{protoTCP: tcpChecksum, protoUDP: udpChecksum}[l.protocol]; at != 0 && len(upper) >= at+2 {
		clear(upper[at : at+2])
		be.PutUint16(upper[at:], nonZero(^naiveSum(pseudo(h.Source, h.Destination, l.protocol, len(upper)), upper)))
	}
}

func TestATrainRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		protocol uint8
		at       int
		flip     byte
		damaged  bool // the checksums stay as they were
		both     bool
	}{
		"damaged TCP data":    {protocol: protoTCP, at: 60, flip: 1, damaged: true},
		"damaged UDP data":    {protocol: protoUDP, at: 60, flip: 1, damaged: true},
		"a damaged IP header": {protocol: protoTCP, at: ipv4Checksum, flip: 1, damaged: true},
		"a congestion mark":   {protocol: protoTCP, at: 1, flip: 3},
		"another TTL":         {protocol: protoUDP, at: 8, flip: 1},
		"a gap in the IDs":    {protocol: protoUDP, at: ipv4ID, flip: 0x40},
		"another port":        {protocol: protoUDP, at: 21, flip: 1},
		"a gap in the stream": {protocol: protoTCP, at: 20 + tcpSequence, flip: 1},
		"another ACK":         {protocol: protoTCP, at: 31, flip: 1},
		"another window":      {protocol: protoTCP, at: 35, flip: 1},
		"another timestamp":   {protocol: protoTCP, at: 47, flip: 1},
		"FIN":                 {protocol: protoTCP, at: 20 + tcpFlags, flip: tcpFIN, both: true},
		"CWR":                 {protocol: protoTCP, at: 20 + tcpFlags, flip: tcpCWR, both: true},
		"data after PSH":      {protocol: protoTCP, at: 20 + tcpFlags, flip: tcpPSH, both: true},
		"fragments":           {protocol: protoUDP, at: ipv4Fragment, flip: 0x20, both: true},
		"a wrong UDP length":  {protocol: protoUDP, at: 25, flip: 1, both: true},
	} {
		for spoilt := range 2 {
			packets := onTheWire(c.protocol, source4, dest4, 200, 100)
			for i, pkt := range packets {
				if i == spoilt || c.both {
					pkt[c.at] ^= c.flip
				}
				if !c.damaged {
					repair(pkt)
				}
			}
			if records := joinAll(Offload{}, packets); len(records) != 2 {
				t.Errorf("%s in packet %d was joined", name, spoilt)
			}
		}
	}
}

func TestWhichDatagramsJoin(t *testing.T) {
	partial, pkt := offloadedUDP(source4, dest4, make([]byte, 50), 50)
	partial.GSOType, partial.SegmentSize = GSONone, 0
	inner := partial
	inner.ChecksumStart += 8
	sealed := func(pkt []byte) []byte { sealIPv4(pkt, ipv4Len); return pkt }
	repaired := func(pkt []byte) []byte { repair(pkt); return pkt }
	atomic := sealed(with(pkt, ipv4Fragment, 0x40))
	for name, c := range map[string]struct {
		offload Offload
		pkt     []byte
		writes  int
	}{
		"one ID with DF":        {partial, atomic, 1},
		"one ID without":        {partial, pkt, 2},
		"a wrong partial sum":   {partial, with(atomic, 26, 1, 2), 2},
		"a tunnel's inner sum":  {inner, atomic, 2},
		"no checksum":           {Offload{}, with(atomic, 26, 0, 0), 2},
		"a complete checksum":   {Offload{}, repaired(slices.Clone(atomic)), 1},
		"VXLAN with a checksum": {Offload{}, repaired(with(atomic, 22, 4789>>8, 4789&0xff)), 2},
	} {
		if records := joinAll(c.offload, [][]byte{c.pkt, c.pkt}); len(records) != c.writes {
			t.Errorf("%s: %d writes, not %d", name, len(records), c.writes)
		}
	}
}

// FuzzTrain edits the packets of a stream. Whatever is joined, the splitter must give them all back.
func FuzzTrain(f *testing.F) {
	for kind := range uint8(4) {
		f.Add(kind, uint8(40), []byte{1, 33, 8, 1, 2, 70, 1, 0})
	}
	f.Fuzz(func(t *testing.T, kind, size uint8, edits []byte) {
		hosts := [][2]netip.Addr{{source4, dest4}, {source6, dest6}}[kind&1]
		packets := onTheWire([]uint8{protoTCP, protoUDP}[kind>>1&1], hosts[0], hosts[1], 4*int(size)+35, int(size)+8)
		for ; len(edits) >= 4; edits = edits[4:] {
			i := int(edits[0]) % len(packets)
			for j, pkt := range packets {
				if j == i || edits[3]&2 != 0 {
					pkt[int(edits[1])%len(pkt)] ^= edits[2]
					if edits[3]&1 != 0 {
						repair(pkt)
					}
				}
			}
		}
		got := cutAll(t, joinAll(Offload{}, packets))
		if !slices.EqualFunc(got, packets, equivalent) {
			t.Errorf("%x\ncame back as\n%x", packets, got)
		}
	})
}

// equivalent allows for the ID of an intact packet with DF, and for the two zeros of a checksum.
func equivalent(a, b []byte) bool {
	if bytes.Equal(a, b) {
		return true
	}
	h, _ := Parse(b)
	l, ok := measure(b)
	if !ok || len(a) != len(b) || !l.ipv6 && naiveSum(b[:l.transport]) != 0xffff ||
		naiveSum(pseudo(h.Source, h.Destination, l.protocol, len(b)-l.transport), b[l.transport:]) != 0xffff {
		return false
	}
	a, b = slices.Clone(a), slices.Clone(b)
	for _, pkt := range [][]byte{a, b} {
		if !l.ipv6 && h.DontFragment {
			clear(pkt[ipv4ID:ipv4Fragment])
		}
		repair(pkt)
	}
	return bytes.Equal(a, b)
}
