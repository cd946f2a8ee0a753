package datapath

import (
	"bytes"
	"net/netip"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
)

// Bounds on the packets that wait for a next hop or a connection. They wait on the heap,
// so that dead peers cannot tie up send slots; when a place is full the newest is dropped.
const (
	maxParkedPackets, maxParkedBytes = 64, 192 << 10 // for one next hop or peer
	maxLotBytes                      = 8 << 20       // for one worker
	maxUnresolved                    = 1024          // next hops being looked for, by one worker
)

type parkedPacket struct {
	offload packet.Offload
	bytes   []byte
	isFrame bool // made by the daemon, header and all
}

// parking holds what waits for one next hop or one lane.
type parking struct {
	packets []parkedPacket
	bytes   int
}

// parkingLot sums up a worker's parkings.
type parkingLot struct {
	packets, bytes int
}

func (w *Worker) park(place *parking, p parkedPacket) {
	// A place gets no more than the lot has left, so that there is room for a newcomer.
	room := maxLotBytes - w.parked.bytes
	if len(place.packets) == maxParkedPackets || place.bytes+len(p.bytes) > min(maxParkedBytes, room) {
		w.dropTx(stats.DropPendingFull)
		return
	}
	p.bytes = bytes.Clone(p.bytes)
	place.packets = append(place.packets, p)
	place.bytes += len(p.bytes)
	w.parked.packets++
	w.parked.bytes += len(p.bytes)
}

func (w *Worker) unpark(place *parking) []parkedPacket {
	packets := place.packets
	w.parked.packets -= len(packets)
	w.parked.bytes -= place.bytes
	*place = parking{}
	return packets
}

// replay sends parked packets on their way again. Frames have no address, and go by l.
func (w *Worker) replay(place *parking, l *lane) {
	for _, p := range w.unpark(place) {
		if p.isFrame {
			w.sendFrame(l, p.bytes)
		} else {
			w.forward(p.offload, p.bytes)
		}
	}
}

func (w *Worker) dropParked(place *parking, reason stats.Drop) {
	for _, p := range w.unpark(place) {
		w.dropTx(reason)
		if !p.isFrame {
			w.tellUnreachable(p.bytes)
		}
	}
}

func (w *Worker) awaitConnection(l *lane, p parkedPacket) {
	w.park(&l.parked, p)
	if !l.asked {
		l.asked = true
		w.path.outbox.post(Event{Type: NeedConnection, Peer: l.peer, Worker: w.number})
	}
}

func (w *Worker) giveUp(l *lane) {
	l.asked = false
	w.dropParked(&l.parked, stats.DropUnreachable)
}

func (w *Worker) awaitHop(next netip.Addr, out *outgoing) {
	place := w.unresolved[next]
	if place == nil {
		if len(w.unresolved) == maxUnresolved {
			w.dropTx(stats.DropTableFull)
			return
		}
		place = &parking{}
		w.unresolved[next] = place
		w.path.outbox.post(Event{Type: NeedHop, Addr: next, Source: out.header.Source})
	}
	w.park(place, parkedPacket{offload: out.offload, bytes: out.bytes})
}

func (w *Worker) setHop(addr netip.Addr, to hop) {
	old := w.hops[addr]
	w.hops[addr] = to
	if old.peer != nil && old != to {
		// The neighbour restarted or the address moved: what waited for the old one follows.
		l := &old.peer.lanes[w.number]
		w.replay(&l.parked, l)
	}
	if place := w.unresolved[addr]; place != nil {
		delete(w.unresolved, addr)
		w.replay(place, nil)
	}
}

func (w *Worker) clearHop(addr netip.Addr, reason stats.Drop) {
	old := w.hops[addr]
	delete(w.hops, addr)
	if old.peer != nil {
		// What waits for a connection would otherwise fall behind packets that come after it.
		l := &old.peer.lanes[w.number]
		w.replay(&l.parked, l)
	}
	if place := w.unresolved[addr]; place != nil {
		delete(w.unresolved, addr)
		w.dropParked(place, reason)
	}
}
