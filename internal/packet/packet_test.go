package packet

import (
	"slices"
	"testing"
)

func TestParse(t *testing.T) {
	v4 := ip(source4, dest4, protoUDP, nil, make([]byte, 8))
	v6 := ip(source6, dest6, protoUDP, nil, make([]byte, 8))
	chain := slices.Concat(extension(protoRouting, 1), extension(protoDestOptions, 3), extension(protoTCP, 2))
	for name, test := range map[string]struct {
		pkt  []byte
		want Header // zero if malformed
	}{
		"IPv4":                    {v4, Header{source4, dest4, protoUDP, false}},
		"IPv4 with DF":            {with(v4, 6, 0x40), Header{source4, dest4, protoUDP, true}},
		"IPv4 with padding":       {append(slices.Clone(v4), 0), Header{source4, dest4, protoUDP, false}},
		"IPv6":                    {v6, Header{source6, dest6, protoUDP, true}},
		"IPv6 extension headers":  {ip(source6, dest6, protoHopByHop, chain, nil), Header{source6, dest6, protoTCP, true}},
		"IPv6 chain cut short":    {ip(source6, dest6, protoHopByHop, chain[:20], nil), Header{source6, dest6, protoRouting, true}},
		"empty":                   {},
		"version 5":               {pkt: with(v4, 0, 0x55)},
		"IPv4 cut short":          {pkt: v4[:27]},
		"IPv4 header too short":   {pkt: with(v4, 0, 0x44)},
		"IPv4 header past length": {pkt: with(v4, 0, 0x48)},
		"IPv4 length zero":        {pkt: with(v4, 2, 0, 0)},
		"IPv6 cut short":          {pkt: v6[:47]},
	} {
		if got, ok := Parse(test.pkt); got != test.want || ok != (test.want != Header{}) {
			t.Errorf("%s: got %+v, %v", name, got, ok)
		}
	}
}

func TestClassification(t *testing.T) {
	igmp := func(typ uint8) []byte {
		return ip(source4, dest4, protoIGMP, []byte{0x94, 4, 0, 0}, []byte{typ, 0, 0, 0})
	}
	mld := func(typ uint8) []byte {
		return ip(source6, dest6, protoHopByHop, extension(protoICMPv6, 1), []byte{typ, 0, 0, 0})
	}
	icmpv6 := func(typ uint8) []byte { return ip(source6, dest6, protoICMPv6, nil, []byte{typ, 0, 0, 0}) }
	for name, test := range map[string]struct {
		pkt               []byte
		report, discovery bool
	}{
		"IGMPv1 report":         {pkt: igmp(0x12), report: true},
		"IGMPv2 report":         {pkt: igmp(0x16), report: true},
		"IGMPv2 leave":          {pkt: igmp(0x17), report: true},
		"IGMPv3 report":         {pkt: igmp(0x22), report: true},
		"IGMP query":            {pkt: igmp(0x11)},
		"MLDv1 report":          {pkt: mld(131), report: true},
		"MLDv1 done":            {pkt: mld(132), report: true},
		"MLDv2 report":          {pkt: mld(143), report: true},
		"MLD query":             {pkt: mld(130)},
		"solicitation":          {pkt: icmpv6(135), discovery: true},
		"advertisement":         {pkt: icmpv6(136), discovery: true},
		"router solicitation":   {pkt: icmpv6(133)},
		"redirect":              {pkt: icmpv6(137)},
		"type only in padding":  {pkt: append(ip(source6, dest6, protoICMPv6, nil, nil), 135)},
		"ICMPv6 inside IPv4":    {pkt: ip(source4, dest4, protoICMPv6, nil, []byte{135})},
		"later fragment's data": {pkt: ip(source6, dest6, protoFragment, []byte{protoICMPv6, 0, 0, 8, 0, 0, 0, 1}, []byte{135})},
	} {
		h, ok := Parse(test.pkt)
		if report, discovery := IsMembershipReport(h, test.pkt), IsNeighbourDiscovery(h, test.pkt); !ok || report != test.report || discovery != test.discovery {
			t.Errorf("%s: parsed %v, report %v, discovery %v", name, ok, report, discovery)
		}
	}
}

func TestNothingAllocates(t *testing.T) {
	o4, v4 := offloaded(source4, dest4, 9000, 1448)
	o6, v6 := offloaded(source6, dest6, 9000, 1428)
	dst := make([]byte, 1500)
	var s Splitter
	written := 0
	drain := func() {
		for n := s.Next(dst); n > 0; n = s.Next(dst) {
			written += n
		}
	}
	exercise := func(o Offload, pkt []byte) {
		o.Put(dst)
		safe, valid := ParseOffload(dst).Validate(pkt)
		h, _ := Parse(pkt)
		if !valid || safe.Segments(pkt) != 7 || safe.WireLen(pkt) != 1500 || IsMembershipReport(h, pkt) || IsNeighbourDiscovery(h, pkt) {
			t.Fatal("the packet was misread")
		}
		s.Segment(o, pkt)
		drain()
		FinishChecksum(o, pkt)
		s.Fragment(pkt, len(dst), 1)
		drain()
		written += TooBig(dst, pkt, 1400) + Unreachable(dst, pkt)
	}
	if n := testing.AllocsPerRun(10, func() { exercise(o4, v4); exercise(o6, v6) }); n != 0 || written < 10*4*9000 {
		t.Errorf("%v allocations per run, with %d bytes written", n, written)
	}
}

func FuzzPacket(f *testing.F) {
	_, v4 := offloaded(source4, dest4, 100, 8)
	_, v6 := offloaded(source6, dest6, 100, 8)
	f.Add(v4, 68)
	f.Add(v6, 64)
	f.Add(ip(source4, dest4, protoICMP, []byte{0x94, 4, 0, 0, 7, 3, 4, 0}, make([]byte, 100)), 48)
	f.Add(ip(source6, dest6, protoHopByHop, append(extension(protoFragment, 1), protoICMPv6, 0, 0, 1, 0, 0, 0, 9), make([]byte, 96)), 80)
	f.Fuzz(func(t *testing.T, pkt []byte, mtu int) {
		h, ok := Parse(pkt)
		IsMembershipReport(h, pkt)
		IsNeighbourDiscovery(h, pkt)

		dst := make([]byte, MaxErrorLen)
		Unreachable(dst, pkt)
		if n := TooBig(dst, pkt, mtu); n > 0 {
			checkIP(t, dst[:n])
			if Unreachable(make([]byte, MaxErrorLen), dst[:n]) != 0 {
				t.Fatal("an error drew an error")
			}
		}

		var s Splitter
		if s.Fragment(pkt, mtu, 1) && !ok {
			t.Fatal("a malformed packet was fragmented")
		}
		for _, piece := range drain(&s, len(pkt)) {
			if got, ok := Parse(piece); !ok || len(piece) > mtu || got.Source != h.Source || got.Destination != h.Destination {
				t.Fatalf("bad fragment % x", piece)
			}
		}
	})
}
