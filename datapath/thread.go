package datapath

import (
	"fmt"
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/hca"
)

// thread gives one half of a worker, or both, their turns, and owns what they wait on.
type thread struct {
	worker   *Worker
	receiver *receiver // nil if another thread has it
	sender   *sender   // likewise
	halves   []*half

	channel hca.Channel // the halves' completion queues report to it
	bell    bell        // their mailboxes ring it
}

func newThread(w *Worker, r *receiver, s *sender) *thread {
	t := &thread{worker: w, receiver: r, sender: s, bell: bell{fd: -1}}
	if r != nil {
		t.halves = append(t.halves, &r.half)
	}
	if s != nil {
		t.halves = append(t.halves, &s.half)
	}
	for _, h := range t.halves {
		h.mailbox.bell = &t.bell
	}
	return t
}

func (t *thread) open() (err error) {
	t.channel, err = t.worker.path.cfg.Device.CreateChannel()
	if err == nil && t.receiver != nil {
		err = t.receiver.open(t.channel)
	}
	if err == nil && t.sender != nil {
		err = t.sender.open(t.channel)
	}
	return err
}

// work gives each half a turn, and reports whether either has more to do.
func (t *thread) work(now time.Time, queueReadable bool) (more bool) {
	if r := t.receiver; r != nil {
		before := r.packets
		more = r.turn(now)
		// What was just written has often been answered already.
		queueReadable = queueReadable || r.packets != before
	}
	return t.sender != nil && t.sender.turn(now, queueReadable) || more
}

// prepareSleep arms the completion queues, and reports whether something slipped in before.
func (t *thread) prepareSleep(notified bool) (busy bool) {
	if !t.worker.stopped.Load() && (!notified || t.takeNotifications()) {
		busy = t.receiver != nil && t.receiver.prepareSleep()
		busy = t.sender != nil && t.sender.prepareSleep() || busy
	}
	if !busy {
		for _, h := range t.halves {
			h.tally.publish()
		}
	}
	return busy
}

// takeNotifications notes which completion queues are no longer armed, and reports whether it could.
func (t *thread) takeNotifications() bool {
	for t.armed() {
		cq, err := t.channel.Take()
		if err != nil {
			t.worker.fatal(fmt.Errorf("reading the completion channel: %w", err))
		}
		if cq == nil {
			return err == nil
		}
		for _, h := range t.halves {
			h.completions.armed = h.completions.armed && h.completions.cq != cq
		}
	}
	return true
}

func (t *thread) armed() (armed bool) {
	for _, h := range t.halves {
		armed = armed || h.completions.armed
	}
	return armed
}

// deadline is when a turn is due although nothing is readable. Zero means never.
func (t *thread) deadline() (next time.Time) {
	if t.worker.stopped.Load() {
		return next
	}
	for _, h := range t.halves {
		if h.called() {
			return time.Unix(0, 0)
		}
	}
	if t.receiver != nil {
		next = t.receiver.deadline()
	}
	if t.sender != nil {
		next = deadline.Earliest(next, t.sender.deadline())
	}
	return next
}

func (t *thread) packets() (n uint64) {
	for _, h := range t.halves {
		n += h.packets
	}
	return n
}
