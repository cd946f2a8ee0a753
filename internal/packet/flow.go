package packet

import "math/bits"

// Flow is a hash of what the packets that must stay in order have in common: addresses, protocol and ports.
type Flow uint32

// A Classifier finds the flows of successive packets. The zero value is ready.
type Classifier struct {
	// Seed keeps others from choosing flows that collide. It must not change once in use.
	Seed uint64
	// Only a first fragment shows its ports, so its flow is kept here for those that follow.
	fragmented [64]struct {
		identity uint32
		flow     Flow
	}
}

// Flow returns the flow of an IP packet, or 0 if it is none.
func (c *Classifier) Flow(pkt []byte) Flow {
	l, ok := measure(pkt)
	if !ok {
		return 0
	}
	addresses := pkt[ipv4Source:ipv4Len]
	if l.ipv6 {
		addresses = pkt[ipv6Source:ipv6Len]
	}
	hosts := c.Seed
	for ; len(addresses) > 0; addresses = addresses[8:] {
		hosts = mix(hosts, le.Uint64(addresses))
	}
	rest := uint64(l.protocol) << 32
	if hasPorts(l.protocol) && !l.later && l.transport+4 <= l.length {
		rest |= uint64(le.Uint32(pkt[l.transport:]))
	}
	flow := Flow(mix(hosts, rest))
	if !l.fragment {
		return flow
	}

	identity := uint32(mix(hosts, uint64(l.identification)))
	first := &c.fragmented[identity%uint32(len(c.fragmented))]
	switch {
	case !l.later:
		first.identity, first.flow = identity, flow
	case first.identity == identity:
		flow = first.flow
	}
	return flow
}

// IsFragment reports whether pkt is part of a larger IP packet.
func IsFragment(pkt []byte) bool {
	l, ok := measure(pkt)
	return ok && l.fragment
}

func hasPorts(protocol uint8) bool {
	const dccp, sctp, udpLite = 33, 132, 136
	return protocol == protoTCP || protocol == protoUDP || protocol == dccp || protocol == sctp || protocol == udpLite
}

// mix folds a word into a hash, by a wide multiplication with 2⁶⁴ over the golden ratio.
func mix(hash, word uint64) uint64 {
	high, low := bits.Mul64(hash^word, 0x9e3779b97f4a7c15)
	return high ^ low
}

// MarkCongested sets Congestion Experienced (RFC 3168 §5), and reports whether the packet's sender
// understands that. No upper-layer checksum covers the field, so pending offloads stay right.
func MarkCongested(pkt []byte) bool {
	const ipv4ECN, ipv6ECN = 0x03, 0x30 // in the second byte
	l, ok := measure(pkt)
	switch {
	case ok && l.ipv6 && pkt[1]&ipv6ECN != 0:
		pkt[1] |= ipv6ECN
	case ok && !l.ipv6 && pkt[1]&ipv4ECN != 0:
		// Adjusting the checksum (RFC 1624) leaves a damaged header recognisable.
		added := ipv4ECN &^ pkt[1]
		pkt[1] |= ipv4ECN
		be.PutUint16(pkt[ipv4Checksum:], ^fold(uint64(^be.Uint16(pkt[ipv4Checksum:]))+uint64(added)))
	default:
		return false
	}
	return true
}
