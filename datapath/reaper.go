package datapath

import (
	"errors"
	"slices"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

const (
	// lastWQETimeout is for devices that never raise Last WQE Reached, like SoftRoCE before Linux 6.5.
	lastWQETimeout = 200 * time.Millisecond
	// flushTimeout bounds each wait for a flush, which takes microseconds if it comes at all.
	flushTimeout = 250 * time.Millisecond
	// drainQPDepth is the markers that the fallback queue pair can hold at once.
	drainQPDepth = 64
)

// discard destroys a queue pair that never ran. Flushes that might never come are not
// waited for; any that do come carry an old generation.
func (w *Worker) discard(c *Conn) {
	if c.heard.Load() > 0 {
		w.drain(c)
		return
	}
	w.destroy(c, stats.ReapImmediate)
}

// drain moves a queue pair to error and waits until nothing of it can complete any more:
//
//	with an SRQ   Last WQE Reached, then a marker that completes behind its receives
//	otherwise     as many flushes as it has requests
func (w *Worker) drain(c *Conn) {
	w.detach(c)
	w.conns[c.index] = c
	c.drainBegan = w.now
	w.dying = append(w.dying, c)
	switch err := c.qp.Modify(verbs.QPAttr{State: verbs.StateError}); {
	case err != nil:
		w.await(c, destroying, 0)
	case c.direction == inbound && w.path.plan.SRQ:
		w.await(c, awaitingLastWQE, lastWQETimeout)
		if c.sawLastWQE {
			w.postMarker(c)
		}
	case c.posted+c.ring.posted > 0:
		w.await(c, awaitingFlush, flushTimeout)
	default:
		w.destroy(c, stats.ReapFlushed)
	}
}

func (w *Worker) await(c *Conn, p phase, timeout time.Duration) {
	c.phase, c.deadline = p, w.now.Add(timeout)
}

// lastWQEReached may come before the drain, if the queue pair failed by itself, and may repeat.
func (w *Worker) lastWQEReached(c *Conn) {
	c.sawLastWQE = true
	if c.phase == awaitingLastWQE {
		w.postMarker(c)
	} else {
		w.halt(c, Broken, errQPFailed)
	}
}

func marker(c *Conn, r request) []verbs.Send {
	return []verbs.Send{{ID: tag{request: r, generation: c.generation, conn: c.index}.id(), Signaled: true}}
}

func (w *Worker) postMarker(c *Conn) {
	if _, err := c.qp.PostSend(marker(c, requestMarker)); err != nil {
		w.postFallbackMarker(c)
		return
	}
	w.await(c, awaitingMarker, flushTimeout)
}

func (w *Worker) postFallbackMarker(c *Conn) {
	// If this fails too, the timeout lets the completions that are on their way be polled.
	w.await(c, awaitingDrainQP, flushTimeout)
	if w.drainQP != nil || w.openDrainQP() == nil {
		_, _ = w.drainQP.PostSend(marker(c, requestDrainQPMarker))
	}
}

// openDrainQP makes a queue pair that stays in error and flushes whatever is posted to it, until
// nothing is left to drain. It passes through INIT because some adapters refuse RESET to ERR.
func (w *Worker) openDrainQP() error {
	qp, err := w.path.cfg.Device.CreateQP(hca.QPConfig{
		Type: verbs.RC, SendCQ: w.recv.cq, RecvCQ: w.recv.cq,
		Capacity: verbs.QPCapacity{SendDepth: drainQPDepth, RecvDepth: 1},
	})
	if err != nil {
		return err
	}
	binding := w.path.cfg.Binding
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateError} {
		if err := qp.Modify(verbs.QPAttr{State: state, Port: binding.Port, PKeyIndex: binding.PKeyIndex}); err != nil {
			return errors.Join(err, qp.Close())
		}
	}
	w.drainQP = qp
	return nil
}

func (w *Worker) markerCompleted(t tag) {
	switch c := w.connOf(t); {
	case c == nil:
		w.stats.Count(stats.EventStaleCompletion)
	case t.request == requestMarker:
		w.destroy(c, stats.ReapMarker)
	default:
		w.destroy(c, stats.ReapDrainQP)
	}
}

// catchUp handles the receives that have completed so far. It comes before a queue pair is
// destroyed undrained, because some adapters take its completions away with it.
func (w *Worker) catchUp() {
	for left := w.path.plan.recvCQSize(); left > 0 && w.pollReceives() == pollBatch; {
		left -= pollBatch
	}
}

func (w *Worker) expireDrains() {
	if slices.ContainsFunc(w.dying, func(c *Conn) bool { return c.phase > awaitingMarker && !w.now.Before(c.deadline) }) {
		w.catchUp()
	}
	for i := len(w.dying) - 1; i >= 0; i-- { // backwards, as destroy removes its entry
		c := w.dying[i]
		if w.now.Before(c.deadline) {
			continue
		}
		switch c.phase {
		case awaitingLastWQE:
			w.stats.Count(stats.EventLastWQETimeout)
			w.postMarker(c)
		case awaitingMarker:
			w.postFallbackMarker(c)
		default:
			w.destroy(c, stats.ReapForced)
		}
	}
}

// destroy ends a queue pair and takes back what it held.
func (w *Worker) destroy(c *Conn, how stats.Reap) {
	w.dying = slices.DeleteFunc(w.dying, func(d *Conn) bool { return d == c })
	if err := c.qp.Close(); err != nil {
		// Its buffers are not ours while it exists.
		w.await(c, destroying, flushTimeout)
		w.dying = append(w.dying, c)
		return
	}
	c.phase = gone
	w.conns[c.index] = nil
	switch {
	case c.direction == outbound:
		w.strayCompletions = w.strayCompletions || c.posted > 0
		for c.head != nil {
			w.stats.TxDrops[stats.DropConnectionLost].Add(uint64(w.dequeue(c)))
		}
	case w.path.plan.SRQ:
		// Without Last WQE Reached, the marker may have overtaken the flush of a buffer.
		unproven := how == stats.ReapForced || how != stats.ReapImmediate && !c.sawLastWQE
		w.shared.detach(c, unproven || w.path.cfg.Device.Attr().SoftRoCE)
	default:
		w.releaseRing(c)
	}
	if len(w.dying) == 0 && w.drainQP != nil && w.drainQP.Close() == nil {
		w.drainQP = nil
	}
	w.stats.Reaps[how].Add(1)
	if !c.drainBegan.IsZero() {
		w.stats.DrainTime.Observe(w.now.Sub(c.drainBegan))
	}
	w.path.outbox.post(Event{Type: Reaped, Conn: c})
}
