package datapath

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/hca"
)

// Worker moves the packets of one TUN queue, by running a receiver and a sender in turn on one
// goroutine. It belongs to whoever calls Turn, and keeps for itself only what that one waits on.
type Worker struct {
	receiver receiver
	sender   sender

	path    *Path
	number  int
	queue   Queue
	channel hca.Channel // both halves' completion queues report to it
	bell    bell        // both halves' mailboxes ring it
	stopped atomic.Bool
}

func newWorker(p *Path, number int, queue Queue) *Worker {
	w := &Worker{path: p, number: number, queue: queue, bell: bell{fd: -1}}
	w.receiver.init(w)
	w.sender.init(w)
	return w
}

func (w *Worker) open() (err error) {
	if w.channel, err = w.path.cfg.Device.CreateChannel(); err != nil {
		return err
	}
	if err := w.receiver.open(w.channel); err != nil {
		return err
	}
	return w.sender.open(w.channel)
}

func (w *Worker) halves() [2]*half { return [...]*half{&w.receiver.half, &w.sender.half} }

// Turn does one round of work. Unless it reports that more is ready, the worker may sleep
// until its TUN queue or its completion channel is readable, or until Deadline.
func (w *Worker) Turn(now time.Time) (busy bool) {
	return w.work(now, true) || w.prepareSleep(true)
}

// work gives each half a turn, and reports whether either has more to do.
func (w *Worker) work(now time.Time, queueReadable bool) (more bool) {
	received := w.receiver.turn(now)
	// What was just written has often been answered already.
	return w.sender.turn(now, queueReadable || received > 0) || received == pollBatch
}

// prepareSleep arms the completion queues, and reports whether something slipped in before.
func (w *Worker) prepareSleep(notified bool) (busy bool) {
	if w.stopped.Load() {
		return false
	}
	receives, sends := &w.receiver.completions, &w.sender.completions
	for notified && (receives.armed || sends.armed) {
		cq, err := w.channel.Take()
		switch {
		case err != nil:
			w.fatal(fmt.Errorf("reading the completion channel: %w", err))
			return false
		case cq == nil:
			notified = false
		case cq == receives.cq:
			receives.armed = false
		default:
			sends.armed = false
		}
	}
	busy = w.receiver.prepareSleep()
	return w.sender.prepareSleep() || busy
}

// Deadline is when the worker needs a turn although nothing is readable. Zero means never.
func (w *Worker) Deadline() (next time.Time) {
	switch {
	case w.stopped.Load():
		return next
	case w.receiver.called() || w.sender.called():
		return time.Unix(0, 0)
	}
	return deadline.Earliest(w.receiver.deadline(), w.sender.deadline())
}

// fatal stops both halves; the daemon will close the Path and open the port anew.
func (w *Worker) fatal(cause error) {
	if !w.stopped.Swap(true) {
		w.path.outbox.post(Event{Type: Fatal, Worker: w.number, Err: cause})
	}
}

// stop ends run, from any goroutine.
func (w *Worker) stop() {
	w.stopped.Store(true)
	w.bell.ring()
}

// abandon counts what a stopped worker still holds.
func (w *Worker) abandon() {
	w.receiver.abandon()
	w.sender.abandon()
}

func (w *Worker) close() error {
	return errors.Join(w.receiver.close(), closeAll(w.sender.completions.cq, w.channel), w.bell.close())
}
