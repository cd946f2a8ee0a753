package datapath

import (
	"errors"
	"slices"
	"time"

	"ipoibd/internal/deadline"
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

// reaper destroys a half's queue pairs, each once nothing of it can complete any more.
type reaper struct {
	*half
	// release takes back what a destroyed queue pair held.
	release func(*Conn, stats.Reap)
	dying   []*Conn
	drainQP hca.QP // only ever a receiver's
}

// discard destroys a queue pair that never ran. Flushes that might never come are not
// waited for; any that do come carry an old generation.
func (r *reaper) discard(c *Conn) {
	if c.heard.Load() > 0 {
		r.drain(c)
		return
	}
	r.destroy(c, stats.ReapImmediate)
}

// drain moves a queue pair to error and waits until nothing of it can complete any more:
//
//	with an SRQ   Last WQE Reached, then a marker that completes behind its receives
//	otherwise     as many flushes as it has requests
func (r *reaper) drain(c *Conn) {
	c.leaveLane()
	r.conns[c.index] = c
	c.drainBegan = r.now
	r.dying = append(r.dying, c)
	switch err := c.qp.Modify(verbs.QPAttr{State: verbs.StateError}); {
	case err != nil:
		r.await(c, destroying, 0)
	case c.direction == inbound && r.path.plan.SRQ:
		r.await(c, awaitingLastWQE, lastWQETimeout)
		if c.sawLastWQE {
			r.postMarker(c)
		}
	case c.posted+c.ring.posted > 0:
		r.await(c, awaitingFlush, flushTimeout)
	default:
		r.destroy(c, stats.ReapFlushed)
	}
}

func (r *reaper) await(c *Conn, p phase, timeout time.Duration) {
	c.phase, c.deadline = p, r.now.Add(timeout)
}

// lastWQEReached may come before the drain, if the queue pair failed by itself, and may repeat.
func (r *reaper) lastWQEReached(c *Conn) {
	c.sawLastWQE = true
	if c.phase == awaitingLastWQE {
		r.postMarker(c)
	} else {
		r.halt(c, Broken, errQPFailed)
	}
}

func marker(c *Conn, kind request) []verbs.Send {
	return []verbs.Send{{ID: tag{request: kind, generation: c.generation, conn: c.index}.id(), Signaled: true}}
}

func (r *reaper) postMarker(c *Conn) {
	if _, err := c.qp.PostSend(marker(c, requestMarker)); err != nil {
		r.postFallbackMarker(c)
		return
	}
	r.await(c, awaitingMarker, flushTimeout)
}

func (r *reaper) postFallbackMarker(c *Conn) {
	// If this fails too, the timeout lets the completions that are on their way be polled.
	r.await(c, awaitingDrainQP, flushTimeout)
	if r.drainQP != nil || r.openDrainQP() == nil {
		_, _ = r.drainQP.PostSend(marker(c, requestDrainQPMarker))
	}
}

// openDrainQP makes a queue pair that stays in error and flushes whatever is posted to it, until
// nothing is left to drain. It passes through INIT because some adapters refuse RESET to ERR.
func (r *reaper) openDrainQP() error {
	qp, err := r.path.cfg.Device.CreateQP(hca.QPConfig{
		Type: verbs.RC, SendCQ: r.completions.cq, RecvCQ: r.completions.cq,
		Capacity: verbs.QPCapacity{SendDepth: drainQPDepth, RecvDepth: 1},
	})
	if err != nil {
		return err
	}
	binding := r.path.cfg.Binding
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateError} {
		if err := qp.Modify(verbs.QPAttr{State: state, Port: binding.Port, PKeyIndex: binding.PKeyIndex}); err != nil {
			return errors.Join(err, qp.Close())
		}
	}
	r.drainQP = qp
	return nil
}

func (r *reaper) markerCompleted(t tag) {
	switch c := r.conns.of(t); {
	case c == nil:
		r.stats.Count(stats.EventStaleCompletion)
	case t.request == requestMarker:
		r.destroy(c, stats.ReapMarker)
	default:
		r.destroy(c, stats.ReapDrainQP)
	}
}

func (r *reaper) deadline() (next time.Time) {
	for _, c := range r.dying {
		next = deadline.Earliest(next, c.deadline)
	}
	return next
}

// aboutToForce reports whether expire would now destroy a queue pair undrained.
func (r *reaper) aboutToForce() bool {
	return slices.ContainsFunc(r.dying, func(c *Conn) bool { return c.phase > awaitingMarker && !r.now.Before(c.deadline) })
}

// expire takes each queue pair whose wait is over to its next phase.
func (r *reaper) expire() {
	for i := len(r.dying) - 1; i >= 0; i-- { // backwards, as destroy removes its entry
		c := r.dying[i]
		if r.now.Before(c.deadline) {
			continue
		}
		switch c.phase {
		case awaitingLastWQE:
			r.stats.Count(stats.EventLastWQETimeout)
			r.postMarker(c)
		case awaitingMarker:
			r.postFallbackMarker(c)
		default:
			r.destroy(c, stats.ReapForced)
		}
	}
}

// destroy ends a queue pair and takes back what it held.
func (r *reaper) destroy(c *Conn, how stats.Reap) {
	r.dying = slices.DeleteFunc(r.dying, func(d *Conn) bool { return d == c })
	if err := c.qp.Close(); err != nil {
		// Its buffers are not ours while it exists.
		r.await(c, destroying, flushTimeout)
		r.dying = append(r.dying, c)
		return
	}
	c.phase = gone
	r.conns[c.index] = nil
	r.release(c, how)
	if len(r.dying) == 0 && r.drainQP != nil && r.drainQP.Close() == nil {
		r.drainQP = nil
	}
	r.stats.Reaps[how].Add(1)
	if !c.drainBegan.IsZero() {
		r.stats.DrainTime.Observe(r.now.Sub(c.drainBegan))
	}
	r.path.outbox.post(Event{Type: Reaped, Conn: c})
}
