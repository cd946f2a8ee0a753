package datapath

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
)

// A send slot is laid out so that a packet, read once, is in place for either kind of frame:
//
//	extended   header (4) | packet length (2) | offload header (10) | packet
//	RFC 4755                                        | header (4) | packet
const (
	recordAt = wire.HeaderLen + wire.RecordHeaderLen
	packetAt = recordAt + packet.OffloadLen
)

const icmpPerSecond, icmpBurst = 100, 50

// hop is how a next hop or a group is reached.
type hop struct {
	peer     *Peer        // nil for a group
	datagram *Destination // nil: by connection
}

// route remembers the latest look-up, since packets come in trains.
type route struct {
	destination netip.Addr
	hop
}

// outgoing is a packet from the host.
type outgoing struct {
	header  packet.Header
	offload packet.Offload
	bytes   []byte
}

// readQueue forwards a batch of packets from the host, and reports whether more may wait.
func (w *Worker) readQueue() (more bool) {
	for packets, bytes := 0, 0; packets < readBatchPackets && bytes < readBatchBytes; packets++ {
		if w.datagramsBacklogged() {
			return false
		}
		buf := w.pool.landing.buf
		n, err := w.queue.Read(buf[recordAt:])
		if err != nil {
			if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
				w.fatal(fmt.Errorf("reading from the interface: %w", err))
			}
			return false
		}
		w.packets++
		bytes += n
		if n < packet.OffloadLen {
			w.dropTx(stats.DropMalformed)
			continue
		}
		w.forward(packet.ParseOffload(buf[recordAt:]), buf[packetAt:recordAt+n])
	}
	return true
}

func (w *Worker) forward(offload packet.Offload, bytes []byte) {
	header, ok := packet.Parse(bytes)
	if !ok {
		w.dropTx(stats.DropMalformed)
		return
	}
	out := outgoing{header: header, offload: offload, bytes: bytes}
	if header.Destination != w.latest.destination && !w.lookUp(&out) {
		return
	}
	if to := w.latest.hop; to.datagram != nil {
		w.sendDatagram(to, &out)
	} else {
		w.sendConnected(&to.peer.lanes[w.number], &out)
	}
}

// lookUp sets w.latest for a packet, or else parks or drops it.
func (w *Worker) lookUp(out *outgoing) bool {
	destination := out.header.Destination
	next := w.routes.nextHop(destination)
	group := isGroup(next)
	discovers := w.path.cfg.Datagrams
	if group && discovers && packet.IsMembershipReport(out.header, out.bytes) && w.path.outbox.reserve() {
		w.path.outbox.post(Event{Type: MembershipChanged})
	}

	to, found := hop{}, false
	if !group {
		to.peer, found = w.routes.Static.Lookup(next)
	}
	if !found {
		to, found = w.hops[next]
	}
	switch {
	case found:
		w.latest = route{destination: destination, hop: to}
		if group {
			w.latest.destination = netip.Addr{} // so that the next report is noticed too
		}
	case discovers:
		w.awaitHop(next, out)
	case group:
		w.dropTx(stats.DropNoMulticast)
	default:
		w.dropTx(stats.DropNoPeer)
		w.tellUnreachable(out.bytes)
	}
	return found
}

// carrier is where finished packets go: a connection or a datagram destination.
type carrier struct {
	conn *Conn
	hop
}

func (w *Worker) sendConnected(l *lane, out *outgoing) {
	c := l.conn
	switch {
	case c == nil:
		w.awaitConnection(l, parkedPacket{offload: out.offload, bytes: out.bytes})
	case c.terms.Features.Has(wire.FeatureOffload) && out.offload.WireLen(out.bytes) <= c.terms.MTU &&
		len(out.bytes) <= wire.MaxRecordPacket:
		w.queuePacket(c, out.offload, out.bytes)
	default:
		w.finish(carrier{conn: c}, c.terms.MTU, out)
	}
}

// finish sends a packet as plain IP packets of at most mtu bytes, doing in software whatever
// the host left undone.
func (w *Worker) finish(to carrier, mtu int, out *outgoing) {
	length := out.offload.WireLen(out.bytes)
	// IPv6 expects every link to carry 1280 bytes, by fragmenting of its own if it must.
	ipv6 := out.header.Destination.Is6()
	if length > mtu && out.header.DontFragment && (!ipv6 || length > packet.MinIPv6MTU) {
		if to.conn == nil && to.peer == nil {
			w.dropTx(stats.DropMulticastTooBig)
		} else {
			w.dropTx(stats.DropTooBig)
		}
		if ipv6 {
			mtu = max(mtu, packet.MinIPv6MTU)
		}
		w.tellTooBig(out.bytes, mtu)
		return
	}
	if !out.offload.Segmented() {
		if !packet.FinishChecksum(out.offload, out.bytes) {
			w.dropTx(stats.DropMalformed)
			return
		}
		w.fit(to, mtu, out.bytes)
		return
	}

	segments := &w.splitters[0]
	if !segments.Segment(out.offload, out.bytes) {
		w.dropTx(stats.DropMalformed)
		return
	}
	w.stats.Count(stats.EventSegmented)
	for n := segments.Next(w.scratch[0]); n > 0; n = segments.Next(w.scratch[0]) {
		w.fit(to, mtu, w.scratch[0][:n])
	}
}

// fit sends a finished packet, in fragments if it is longer than mtu.
func (w *Worker) fit(to carrier, mtu int, bytes []byte) {
	if len(bytes) <= mtu {
		w.emit(to, bytes)
		return
	}
	fragments := &w.splitters[1]
	w.fragmentID++
	if !fragments.Fragment(bytes, mtu, w.fragmentID) {
		w.dropTx(stats.DropTooBig)
		return
	}
	w.stats.Count(stats.EventFragmented)
	for n := fragments.Next(w.scratch[1]); n > 0; n = fragments.Next(w.scratch[1]) {
		if !w.emit(to, w.scratch[1][:n]) {
			return // the packet is lost, and its other fragments would be of no use
		}
	}
}

func (w *Worker) emit(to carrier, bytes []byte) bool {
	if to.conn != nil {
		return w.queuePacket(to.conn, packet.Offload{}, bytes)
	}
	return w.queueDatagram(to.hop, bytes)
}

func etherTypeOf(bytes []byte) wire.EtherType {
	if bytes[0]>>4 == 6 {
		return wire.TypeIPv6
	}
	return wire.TypeIPv4
}

func (w *Worker) tellTooBig(bytes []byte, mtu int) {
	w.tellHost(0, packet.TooBig(w.scratch[1][packet.OffloadLen:], bytes, mtu))
}

func (w *Worker) tellUnreachable(bytes []byte) {
	w.tellHost(1, packet.Unreachable(w.scratch[1][packet.OffloadLen:], bytes))
}

// tellHost writes the ICMP error of n bytes that stands in the scratch buffer.
func (w *Worker) tellHost(limit, n int) {
	if n == 0 {
		return
	}
	if !w.icmpLimits[limit].AllowN(w.now, 1) {
		w.stats.Count(stats.EventICMPLimited)
		return
	}
	w.stats.Count(stats.EventICMPSent)
	packet.Offload{}.Put(w.scratch[1])
	w.write(w.scratch[1][:packet.OffloadLen+n])
}
