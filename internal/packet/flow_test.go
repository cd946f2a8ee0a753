package packet

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
)

func TestFlows(t *testing.T) {
	var c Classifier
	seen := map[Flow]bool{}
	for _, hosts := range [][2]netip.Addr{{source4, dest4}, {dest4, source4}, {source6, dest6}, {source6, source6}} {
		for _, protocol := range []uint8{protoTCP, protoUDP} {
			for port := range byte(50) {
				ports := []byte{0, port % 10, 0, port / 10}
				flow := c.Flow(ip(hosts[0], hosts[1], protocol, nil, ports))
				if seen[flow] {
					t.Fatalf("%v, protocol %d, ports % x: another flow's hash", hosts, protocol, ports)
				}
				seen[flow] = true

				var s Splitter
				long := ip(hosts[0], hosts[1], protocol, nil, append(ports, randomBytes(seeded(), 3000)...))
				s.Fragment(long, 1280, uint32(port))
				for i, pkt := range append(drain(&s, 1280), long) {
					if c.Flow(pkt) != flow {
						t.Fatalf("%v: piece %d left its flow", hosts, i)
					}
				}
			}
		}
	}
	if c.Flow(ip(source4, dest4, protoICMP, nil, []byte{8, 0, 1, 2})) != c.Flow(ip(source4, dest4, protoICMP, nil, []byte{8, 0, 3, 4})) {
		t.Error("an ICMP checksum was taken for a port")
	}
}

func TestMarkCongested(t *testing.T) {
	for class := range 256 {
		capable, marked := class&3 != 0, class
		if capable {
			marked |= 3
		}
		for id := range 256 { // so that the checksum carries in every way
			build := func(class int) []byte {
				pkt := with(ip(source4, dest4, protoUDP, nil, nil), 1, byte(class), 0, 20, 0x26, byte(id), 0, 0, 64, protoUDP, 0, 0)
				be.PutUint16(pkt[10:], ^naiveSum(pkt))
				return pkt
			}
			if pkt := build(class); MarkCongested(pkt) != capable || !bytes.Equal(pkt, build(marked)) {
				t.Fatalf("class %#x became % x", class, pkt)
			}
		}
		build := func(class int) []byte {
			return with(ip(source6, dest6, protoUDP, nil, nil), 0, 0x60|byte(class>>4), byte(class<<4)|5)
		}
		if pkt := build(class); MarkCongested(pkt) != capable || !bytes.Equal(pkt, build(marked)) {
			t.Fatalf("class %#x became % x", class, pkt)
		}
	}
}

func FuzzFlow(f *testing.F) {
	f.Add(with(ip(source4, dest4, protoUDP, nil, make([]byte, 8)), 1, 2))
	f.Add(ip(source6, dest6, protoFragment, []byte{protoUDP, 0, 0, 1, 0, 0, 0, 7}, make([]byte, 8)))
	f.Fuzz(func(t *testing.T, pkt []byte) {
		var c Classifier
		marked := slices.Clone(pkt)
		if !MarkCongested(marked) && !bytes.Equal(marked, pkt) {
			t.Fatal("a packet that was not marked changed")
		}
		if c.Flow(marked) != c.Flow(pkt) || naiveSum(marked) != naiveSum(pkt) && pkt[0]>>4 == 4 {
			t.Fatal("a mark changed the flow or the header's sum")
		}
	})
}
