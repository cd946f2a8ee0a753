package datapath

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

const (
	// frameAt is where a frame lands in a receive slot: far enough in for an offload header
	// to be written over its own, and with the packet at the offset that it was sent from.
	frameAt = packetAt - wire.HeaderLen
	// maxMessage is the longest message between two ipoibd nodes. It is part of the wire format.
	maxMessage = 65536 + 128
)

func (w *Worker) receiveRequest(t tag) verbs.Recv {
	return verbs.Recv{ID: t.id(), Buf: w.path.arena.slot(t.slot)[frameAt:], LKey: w.path.arena.lkey}
}

// pollReceives handles one batch of completions and posts their buffers again.
func (w *Worker) pollReceives() int {
	n := w.poll(w.recv.cq)
	if n > 0 {
		// A connection's Start was posted before its REP, so before any of this was sent.
		w.obey()
	}
	for i := range w.completions[:n] {
		done := &w.completions[i]
		switch t := tagOf(done.ID); t.request {
		case requestSharedRecv:
			w.shared.completed(t, done)
		case requestRingRecv:
			w.ringCompleted(t, done)
		case requestDatagramRecv:
			w.datagramReceived(t, done)
		case requestMarker, requestDrainQPMarker:
			w.markerCompleted(t)
		}
	}
	if len(w.shared.unposted) > 0 {
		_ = w.shared.post() // what is refused stays listed, for the next turn
	}
	if len(w.spentDatagrams) > 0 {
		w.repostDatagrams()
	}
	w.refillRings()
	return n
}

// received handles a receive of c that completed, and reports whether it carried traffic.
func (w *Worker) received(c *Conn, s slot, done *verbs.Completion) (traffic bool) {
	if done.Status != verbs.StatusSuccess {
		// SoftRoCE does not name the cause of a message that is too long.
		if done.Status == verbs.StatusLocalLength ||
			done.Status == verbs.StatusLocalOperation && w.path.cfg.Device.Attr().SoftRoCE {
			w.dropRx(stats.DropOversized)
		}
		w.failed(c, done.Status)
		return false
	}
	if c.heard.Add(1) == 1 {
		w.path.outbox.post(Event{Type: FirstData, Conn: c})
	}
	buf := w.path.arena.slot(s)[:frameAt+int(done.Len)]
	frame := buf[frameAt:]
	in := arrival{peer: c.peer}
	typ, payload, ok := wire.ParseHeader(frame)
	switch {
	case !ok:
		w.dropRx(stats.DropMalformed)
	case typ == wire.TypeExtension:
		kind := wire.ExtensionKind(frame)
		if kind == wire.KindProbe && c.terms.Features.Has(wire.FeatureProbe) {
			return false
		}
		w.receiveExtension(c, &in, kind, payload)
	case len(payload) > c.terms.MTU:
		w.dropRx(stats.DropOversized)
	default:
		w.receivePlain(&in, typ, buf[packetAt-packet.OffloadLen:])
	}
	c.used.Add(1)
	count(&w.stats.Connected.Received, in.packets, in.bytes, 1)
	count(&c.peer.Flow.Received, in.packets, in.bytes, 1)
	return true
}

// arrival is a message being delivered: where it came from, and what it has yielded.
type arrival struct {
	peer           *Peer     // nil for a datagram from a stranger
	from           verbs.GID // of a datagram with a GRH
	fromLID        verbs.LID // of a datagram
	controlOnly    bool      // the sender is unknown, so it may only introduce itself
	packets, bytes int
}

func (w *Worker) receiveExtension(c *Conn, in *arrival, kind wire.Kind, payload []byte) {
	features := c.terms.Features
	switch {
	case kind == wire.KindRecords && features.Has(wire.FeatureOffload|wire.FeatureBatch):
		for more := true; more; more = len(payload) > 0 {
			record, rest, ok := wire.NextRecord(payload)
			if !ok {
				w.dropRx(stats.DropMalformed)
				return
			}
			offload := packet.ParseOffload(record)
			switch {
			case offload != packet.Offload{} && !features.Has(wire.FeatureOffload):
				w.dropRx(stats.DropUnknownType)
			case offload.WireLen(record[packet.OffloadLen:]) > c.terms.MTU:
				w.dropRx(stats.DropOversized)
			default:
				w.deliver(in, offload, record)
			}
			payload = rest
		}
	case (kind == wire.KindEchoRequest || kind == wire.KindEchoReply) && features.Has(wire.FeatureProbe):
		switch id, ok := wire.ParseEcho(payload); {
		case !ok:
			w.dropRx(stats.DropMalformed)
		case !w.path.outbox.reserve():
			w.dropRx(stats.DropControlFull)
		default:
			w.path.outbox.post(Event{Type: Echo, Peer: c.peer, EchoKind: kind, EchoID: id, EchoSize: len(payload)})
		}
	default:
		w.dropRx(stats.DropUnknownType)
	}
}

// receivePlain handles the payload of an RFC 4391 frame, with room for an offload header in front.
func (w *Worker) receivePlain(in *arrival, typ wire.EtherType, record []byte) {
	switch payload := record[packet.OffloadLen:]; {
	case typ == wire.TypeARP && w.path.cfg.Datagrams:
		w.punt(in, typ, payload)
	case typ != wire.TypeIPv4 && typ != wire.TypeIPv6:
		w.dropRx(stats.DropUnknownType)
	case len(payload) == 0 || etherTypeOf(payload) != typ:
		w.dropRx(stats.DropMalformed)
	default:
		w.deliver(in, packet.Offload{}, record)
	}
}

// deliver checks the IP packet behind record's first bytes, and writes it to the host.
func (w *Worker) deliver(in *arrival, offload packet.Offload, record []byte) {
	bytes := record[packet.OffloadLen:]
	header, ok := packet.Parse(bytes)
	if ok {
		offload, ok = offload.Validate(bytes)
	}
	switch {
	case !ok:
		w.dropRx(stats.DropMalformed)
	case in.peer != nil && in.peer.restricted && !w.owns(in.peer, header):
		w.dropRx(stats.DropSpoofed)
	case w.path.cfg.Datagrams && packet.IsNeighbourDiscovery(header, bytes):
		w.punt(in, wire.TypeIPv6, bytes)
	case in.controlOnly:
		w.dropRx(stats.DropNotAllowed)
	case in.from != verbs.GID{} && !w.portOwns(in.from, header):
		w.dropRx(stats.DropSpoofed)
	default:
		offload.Put(record)
		if w.write(record) {
			in.packets++
			in.bytes += len(bytes)
		}
	}
}

// owns reports whether a packet's source is one that peer may use.
func (w *Worker) owns(peer *Peer, header packet.Header) bool {
	owner, _ := w.routes.Static.Lookup(header.Source)
	return owner == peer || owner == nil && header.Source.IsLinkLocalUnicast()
}

// portOwns is owns for a datagram. A port with no configured peer may use any source.
func (w *Worker) portOwns(port verbs.GID, header packet.Header) bool {
	peers := w.routes.StaticAt[port]
	return peers == nil || slices.ContainsFunc(peers, func(p *Peer) bool { return w.owns(p, header) })
}

// maxControlFrame is above any ARP or ND message that means something.
const maxControlFrame = 4096

// punt passes an ARP or ND message to the control goroutine.
func (w *Worker) punt(in *arrival, typ wire.EtherType, payload []byte) {
	switch {
	case len(payload) > maxControlFrame:
		w.dropRx(stats.DropOversized)
	case !w.path.outbox.reserve():
		w.dropRx(stats.DropControlFull)
	default:
		w.path.outbox.post(Event{Type: ControlFrame, EtherType: typ, Payload: bytes.Clone(payload), From: in.from, FromLID: in.fromLID})
	}
}

func (w *Worker) write(record []byte) bool {
	w.packets++
	_, err := w.queue.Write(record)
	if err != nil {
		w.dropRx(stats.DropInterface)
		if errors.Is(err, os.ErrClosed) {
			w.fatal(fmt.Errorf("writing to the interface: %w", err))
		}
	}
	return err == nil
}
