package datapath

import (
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// repostPeriod is how often buffers that an SRQ refused are offered again.
const repostPeriod = 50 * time.Millisecond

// receiver is the half of a worker that writes to the host. It owns the inbound connections and
// their buffers. A message goes through its pieces from left to right:
//
//	sharedQueue, ringPool or datagramReceiver → unpacker → filter
//
// See half for what it shares with the sender.
type receiver struct {
	half
	shared    sharedQueue // if the Plan has SRQs
	rings     ringPool    // if not
	datagrams datagramReceiver
	unpacker  unpacker
	filter    filter
}

func (r *receiver) init(w *Worker) {
	h, plan := &r.half, w.path.plan
	h.init(w, inbound, plan.InboundLimit)
	r.filter = filter{half: h, routes: &Routes{}}
	r.unpacker = unpacker{half: h, filter: &r.filter}
	r.datagrams = datagramReceiver{half: h, ud: w.path.datagrams, unpacker: &r.unpacker, filter: &r.filter, senders: map[Sender]*Peer{}}
	if plan.SRQ {
		r.shared.init(h, &r.unpacker)
		h.reaper.release = r.shared.release
	} else {
		r.rings.init(h, &r.unpacker)
		h.reaper.release = func(c *Conn, _ stats.Reap) { r.rings.release(c) }
	}
}

func (r *receiver) open(channel hca.Channel) (err error) {
	device, plan := r.path.cfg.Device, r.path.plan
	r.completions.cq, err = device.CreateCQ(min(plan.recvCQSize(), device.Attr().MaxCQE), channel)
	if err != nil || !plan.SRQ {
		return err
	}
	return r.shared.open()
}

// start gives c buffers to receive into.
func (r *receiver) start(c *Conn, terms wire.Terms) {
	r.adopt(c, terms)
	if r.path.plan.SRQ {
		r.shared.attach(c)
	} else {
		r.rings.attach(c)
	}
}

// turn handles one batch of completions and the deadlines that have passed, and reports whether more wait.
func (r *receiver) turn(now time.Time) (more bool) {
	if !r.beginTurn(now) {
		return false
	}
	more = r.collect() == pollBatch
	if r.reaper.aboutToForce() {
		r.catchUp()
	}
	r.reaper.expire()
	if deadline.Due(r.shared.auditAt, now) {
		r.shared.audit()
	}
	return more
}

// collect handles one batch of completions and posts their buffers again.
func (r *receiver) collect() int {
	batch := r.completions.poll()
	if len(batch) > 0 {
		// A connection's Start was posted before its REP, so before any of this was sent.
		r.mailbox.obey()
	}
	for i := range batch {
		done := &batch[i]
		switch t := tagOf(done.ID); t.request {
		case requestSharedRecv:
			r.shared.completed(t, done)
		case requestRingRecv:
			r.rings.completed(t, done)
		case requestDatagramRecv:
			r.datagrams.completed(t, done)
		case requestMarker, requestDrainQPMarker:
			r.reaper.markerCompleted(t)
		}
	}
	if len(r.shared.unposted) > 0 {
		_ = r.shared.post() // what is refused stays listed, for the next turn
	}
	if len(r.datagrams.spent) > 0 {
		r.datagrams.post()
	}
	r.rings.post()
	return len(batch)
}

// catchUp handles the receives that have completed so far. It comes before a queue pair is
// destroyed undrained, because some adapters take its completions away with it.
func (r *receiver) catchUp() {
	for left := r.path.plan.recvCQSize(); left > 0 && r.collect() == pollBatch; {
		left -= pollBatch
	}
}

// prepareSleep asks to be woken by the next completion, and reports whether one slipped in before.
func (r *receiver) prepareSleep() (busy bool) {
	return !r.completions.armed && r.completions.arm() && r.collect() > 0
}

func (r *receiver) deadline() time.Time {
	next := deadline.Earliest(r.reaper.deadline(), r.shared.auditAt)
	if len(r.shared.unposted) > 0 {
		next = deadline.Earliest(next, r.now.Add(repostPeriod))
	}
	return next
}

// abandon counts the messages that arrived and will now never be delivered.
func (r *receiver) abandon() {
	r.mailbox.obey() // an order may carry an SRQ to free
	if r.completions.cq == nil {
		return
	}
	for batch := r.completions.poll(); len(batch) > 0; batch = r.completions.poll() {
		for _, done := range batch {
			if request := tagOf(done.ID).request; done.Status == verbs.StatusSuccess && request != requestMarker && request != requestDrainQPMarker {
				r.dropRx(stats.DropShutdown)
			}
		}
	}
}

func (r *receiver) close() error { return closeAll(r.reaper.drainQP, r.shared.srq, r.completions.cq) }
