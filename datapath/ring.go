package datapath

import (
	"slices"

	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// ringHeadStart is the spare slots that a new ring takes while they are plentiful, so that
// its first burst meets no RNR.
const ringHeadStart = 14

// ring is the receive queue of a connection without an SRQ. It always has the floor slots
// of its index. While it is busy it grows out of its worker's spare slots, and as probes
// show it idle it gives them back; so a thousand rings cost little, and a busy one is deep.
type ring struct {
	spares   []slot // taken from the worker
	unposted []slot
	posted   int
}

func (w *Worker) fillRing(c *Conn) {
	for i := range slot(ringFloor) {
		w.queueRefill(c, w.path.plan.firstFloorSlot(c.index)+i)
	}
	if len(w.spareSlots) > w.path.plan.ReceiveSlots/2 {
		w.growRing(c, ringHeadStart)
	}
	w.refillRings()
}

// growRing takes up to n spare slots. A ring holds at most twice what is left for the others.
func (w *Worker) growRing(c *Conn, n int) {
	r := &c.ring
	for ; n > 0 && ringFloor+len(r.spares) < w.path.plan.ringDepth && len(r.spares) < 2*len(w.spareSlots); n-- {
		s := w.spareSlots[len(w.spareSlots)-1]
		w.spareSlots = w.spareSlots[:len(w.spareSlots)-1]
		r.spares = append(r.spares, s)
		w.queueRefill(c, s)
	}
}

func (w *Worker) queueRefill(c *Conn, s slot) {
	if len(c.ring.unposted) == 0 {
		w.refill = append(w.refill, c)
	}
	c.ring.unposted = append(c.ring.unposted, s)
}

// refillRings posts one chain to each ring that has slots waiting.
func (w *Worker) refillRings() {
	for _, c := range w.refill {
		r := &c.ring
		if c.phase == running {
			chain := w.recvs[:0]
			for _, s := range r.unposted {
				chain = append(chain, w.receiveRequest(tag{request: requestRingRecv, generation: c.generation, conn: c.index, slot: s}))
			}
			w.recvs = chain
			n, err := c.qp.PostRecv(chain)
			r.posted += n
			w.receivePosted.Add(int32(n))
			if err != nil {
				w.halt(c, Broken, err)
			}
		}
		r.unposted = r.unposted[:0]
	}
	clear(w.refill)
	w.refill = w.refill[:0]
}

func (w *Worker) ringCompleted(t tag, done *verbs.Completion) {
	c := w.connOf(t)
	if c == nil {
		// Its slot went back when the queue pair was destroyed, and may be another's by now.
		w.stats.Count(stats.EventStaleCompletion)
		if done.Status == verbs.StatusSuccess {
			w.dropRx(stats.DropStale)
		}
		return
	}
	r := &c.ring
	r.posted--
	w.receivePosted.Add(-1)
	traffic := w.received(c, t.slot, done)
	switch {
	case c.phase == awaitingFlush && r.posted == 0:
		w.destroy(c, stats.ReapFlushed)
	case c.phase != running:
	case (!traffic || len(r.spares) > 2*len(w.spareSlots)+2) && w.shrinkRing(c, t.slot):
	default:
		w.queueRefill(c, t.slot)
		if traffic {
			w.growRing(c, 2)
		}
	}
}

// shrinkRing gives s back, unless it is one of the floor.
func (w *Worker) shrinkRing(c *Conn, s slot) bool {
	i := slices.Index(c.ring.spares, s)
	if i < 0 {
		return false
	}
	c.ring.spares = slices.Delete(c.ring.spares, i, i+1)
	w.spareSlots = append(w.spareSlots, s)
	return true
}

// releaseRing takes back the slots of a destroyed queue pair.
func (w *Worker) releaseRing(c *Conn) {
	w.spareSlots = append(w.spareSlots, c.ring.spares...)
	w.receivePosted.Add(int32(-c.ring.posted))
	c.ring = ring{}
}
