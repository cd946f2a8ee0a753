package datapath

import (
	"time"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
)

// splitter makes plain IP packets that fit, for a way that cannot leave offloads to the receiver.
type splitter struct {
	*half
	transmitter *transmitter
	datagrams   *datagramSender
	icmp        *icmpSource

	segments, fragments cutter // a segment may need fragmenting in turn
	fragmentID          uint32
}

func newSplitter(h *half, transmitter *transmitter, datagrams *datagramSender, icmp *icmpSource) splitter {
	return splitter{
		half: h, transmitter: transmitter, datagrams: datagrams, icmp: icmp,
		segments:   cutter{scratch: make([]byte, slotSize)},
		fragments:  cutter{scratch: make([]byte, slotSize)},
		fragmentID: uint32(time.Now().UnixNano()),
	}
}

// cutter is a packet.Splitter with room for one piece.
type cutter struct {
	packet.Splitter
	scratch []byte
}

// piece returns the next piece, which is empty after the last.
func (c *cutter) piece() []byte { return c.scratch[:c.Next(c.scratch)] }

// carrier is where finished packets go: a connection or a datagram destination.
type carrier struct {
	conn *Conn
	hop
}

func (s *splitter) sendConnected(c *Conn, out *outgoing) {
	s.finish(carrier{conn: c}, c.terms.MTU, out)
}

func (s *splitter) sendDatagram(to hop, out *outgoing) {
	s.datagrams.lock()
	defer s.datagrams.unlock()
	s.finish(carrier{hop: to}, to.datagram.mtu, out)
}

// finish sends a packet as plain IP packets of at most mtu bytes, doing in software whatever
// the host left undone.
func (s *splitter) finish(to carrier, mtu int, out *outgoing) {
	length := out.offload.WireLen(out.bytes)
	// IPv6 expects every link to carry 1280 bytes, by fragmenting of its own if it must.
	ipv6 := out.header.Destination.Is6()
	if length > mtu && out.header.DontFragment && (!ipv6 || length > packet.MinIPv6MTU) {
		if to.conn == nil && to.peer == nil {
			s.dropTx(stats.DropMulticastTooBig)
		} else {
			s.dropTx(stats.DropTooBig)
		}
		if ipv6 {
			mtu = max(mtu, packet.MinIPv6MTU)
		}
		s.icmp.tooBig(out.bytes, mtu)
		return
	}
	if !out.offload.Segmented() {
		if !packet.FinishChecksum(out.offload, out.bytes) {
			s.dropTx(stats.DropMalformed)
			return
		}
		s.fit(to, mtu, out.bytes)
		return
	}

	if !s.segments.Segment(out.offload, out.bytes) {
		s.dropTx(stats.DropMalformed)
		return
	}
	s.count(stats.EventSegmented)
	for segment := s.segments.piece(); len(segment) > 0; segment = s.segments.piece() {
		s.fit(to, mtu, segment)
	}
}

// fit sends a finished packet, in fragments if it is longer than mtu.
func (s *splitter) fit(to carrier, mtu int, bytes []byte) {
	if len(bytes) <= mtu {
		s.emit(to, bytes)
		return
	}
	s.fragmentID++
	if !s.fragments.Fragment(bytes, mtu, s.fragmentID) {
		s.dropTx(stats.DropTooBig)
		return
	}
	s.count(stats.EventFragmented)
	for fragment := s.fragments.piece(); len(fragment) > 0; fragment = s.fragments.piece() {
		if !s.emit(to, fragment) {
			return // the packet is lost, and its other fragments would be of no use
		}
	}
}

func (s *splitter) emit(to carrier, bytes []byte) bool {
	if to.conn != nil {
		return s.transmitter.queuePacket(to.conn, packet.Offload{}, bytes)
	}
	return s.datagrams.add(to.hop, bytes)
}
