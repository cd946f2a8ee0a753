package datapath

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"ipoibd/internal/deadline"
	"ipoibd/internal/packet"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

const (
	// pollBatch is the most completions handled, and buffers posted again, in one go.
	pollBatch = 32
	// A turn reads at most this much, so that receiving gets its share and what was read is sent.
	readBatchPackets, readBatchBytes = 256, 256 << 10

	// sendCheckPeriod is how often acknowledgements are collected when nothing waits for them.
	sendCheckPeriod = 50 * time.Millisecond
)

// Worker moves the packets of one TUN queue. Apart from its mailbox and its atomics, it
// belongs to whoever calls Turn.
type Worker struct {
	path    *Path
	number  int
	queue   Queue
	stats   *stats.Set
	mailbox mailbox
	now     time.Time
	stopped bool
	packets uint64 // read from the queue or written to it

	// Sends complete apart from receives, so that a lone packet's acknowledgement need not wake us.
	channel     hca.Channel
	recv, send  completionQueue
	completions [pollBatch]verbs.Completion
	conns       []*Conn // by connIndex

	// Sending.
	routes           *Routes
	hops             map[netip.Addr]hop
	unresolved       map[netip.Addr]*parking
	latest           route
	parked           parkingLot
	pool             sendPool
	busy             []*Conn // with messages queued
	sends            [sendDepth]verbs.Send
	strayCompletions bool      // a destroyed queue pair may have left some
	datagramsUp      bool      // this turn queued datagrams
	datagramsShort   bool      // and found their queue short
	pausedSince      time.Time // reading waits for the datagram queue
	splitters        [2]packet.Splitter
	scratch          [2][]byte // one for each splitter
	fragmentID       uint32
	icmpLimits       [2]*rate.Limiter // "too big" and "unreachable" must not starve each other

	// Receiving.
	shared         sharedQueue
	spareSlots     []slot  // for rings to grow by
	refill         []*Conn // rings with slots to post
	recvs          []verbs.Recv
	spentDatagrams []slot
	senders        map[Sender]*Peer

	dying   []*Conn
	drainQP hca.QP

	summoned                 atomic.Bool
	receivePosted, sendInUse atomic.Int32
}

type completionQueue struct {
	cq    hca.CQ
	armed bool
}

func newWorker(p *Path, number int, queue Queue) *Worker {
	w := &Worker{
		path: p, number: number, queue: queue, stats: p.cfg.Stats, mailbox: mailbox{bell: -1},
		conns:      make([]*Conn, p.plan.InboundLimit+p.plan.OutboundLimit),
		routes:     &Routes{},
		hops:       map[netip.Addr]hop{},
		unresolved: map[netip.Addr]*parking{},
		senders:    map[Sender]*Peer{},
		fragmentID: uint32(time.Now().UnixNano()),
	}
	for i := range 2 {
		w.scratch[i] = make([]byte, slotSize)
		w.icmpLimits[i] = rate.NewLimiter(icmpPerSecond, icmpBurst)
	}
	w.pool.init(p.arena, p.plan.firstSendSlot(number), p.plan.SendSlots)
	return w
}

func (w *Worker) open() (err error) {
	device, plan := w.path.cfg.Device, w.path.plan
	if w.channel, err = device.CreateChannel(); err != nil {
		return err
	}
	if w.recv.cq, err = device.CreateCQ(min(plan.recvCQSize(), device.Attr().MaxCQE), w.channel); err != nil {
		return err
	}
	if w.send.cq, err = device.CreateCQ(plan.SendSlots+cqSlack, w.channel); err != nil {
		return err
	}
	first := plan.firstReceiveSlot(w.number)
	if !plan.SRQ {
		for i := range plan.ReceiveSlots {
			w.spareSlots = append(w.spareSlots, first+slot(i))
		}
		return nil
	}
	srq, err := device.CreateSRQ(plan.ReceiveSlots)
	if err != nil {
		return err
	}
	w.shared.init(w, first, plan.ReceiveSlots)
	w.shared.adopt(srq)
	return w.shared.post()
}

// abandon counts what a stopped worker still holds.
func (w *Worker) abandon() {
	w.obey() // an order may carry something to free
	lost := w.parked.packets
	for _, c := range w.busy {
		for m := c.head; m != nil; m = m.next {
			lost += m.packets
		}
	}
	w.stats.TxDrops[stats.DropShutdown].Add(uint64(lost))
	if w.recv.cq == nil {
		return
	}
	for {
		n, err := w.recv.cq.Poll(w.completions[:])
		for _, c := range w.completions[:n] {
			if r := tagOf(c.ID).request; c.Status == verbs.StatusSuccess && r != requestMarker && r != requestDrainQPMarker {
				w.dropRx(stats.DropShutdown)
			}
		}
		if n == 0 || err != nil {
			return
		}
	}
}

func (w *Worker) close() error {
	var errs []error
	for _, object := range []interface{ Close() error }{w.drainQP, w.shared.srq, w.recv.cq, w.send.cq, w.channel} {
		if object != nil {
			errs = append(errs, object.Close())
		}
	}
	if w.mailbox.bell >= 0 {
		errs = append(errs, unix.Close(w.mailbox.bell))
		w.mailbox.bell = -1
	}
	return errors.Join(errs...)
}

// Turn does one round of work. Unless it reports that more is ready, the worker may sleep
// until its TUN queue or its completion channel is readable, or until Deadline.
func (w *Worker) Turn(now time.Time) (busy bool) {
	return w.work(now, true) || w.prepareSleep(true)
}

// work handles one batch from each source, and reports whether any has more.
func (w *Worker) work(now time.Time, queueReadable bool) (more bool) {
	w.now = now
	w.obey()
	if w.stopped {
		return false
	}
	received := w.pollReceives()
	acknowledged := w.pollSends()
	// What we just wrote has often been answered already.
	unread := (queueReadable || received > 0) && w.readQueue()
	w.flush(acknowledged < pollBatch)
	w.expire()
	return received == pollBatch || acknowledged == pollBatch || unread
}

// prepareSleep arms the completion queues, and reports whether something slipped in before.
func (w *Worker) prepareSleep(notified bool) (busy bool) {
	if w.stopped {
		return false
	}
	for notified && (w.recv.armed || w.send.armed) {
		cq, err := w.channel.Take()
		switch {
		case err != nil:
			w.fatal(fmt.Errorf("reading the completion channel: %w", err))
			return false
		case cq == nil:
			notified = false
		case cq == w.recv.cq:
			w.recv.armed = false
		default:
			w.send.armed = false
		}
	}
	if !w.recv.armed && w.arm(&w.recv) {
		busy = w.pollReceives() > 0
	}
	if !w.send.armed && w.awaitsSends() && w.arm(&w.send) {
		busy = w.pollSends() > 0 || busy
	}
	return busy
}

func (w *Worker) arm(q *completionQueue) bool {
	if err := q.cq.Arm(); err != nil {
		w.fatal(fmt.Errorf("arming a completion queue: %w", err))
		return false
	}
	q.armed = true
	return true
}

// Deadline is when the worker needs a turn although nothing is readable. Zero means never.
func (w *Worker) Deadline() (next time.Time) {
	switch {
	case w.stopped:
		return next
	case w.mailbox.pending.Load() || w.now.IsZero():
		return time.Unix(0, 0)
	case !w.pausedSince.IsZero():
		next = w.now.Add(datagramRetryPeriod)
	case len(w.busy) > 0 || len(w.shared.unposted) > 0:
		next = w.now.Add(sendCheckPeriod)
	}
	for _, c := range w.dying {
		next = deadline.Earliest(next, c.deadline)
	}
	return deadline.Earliest(next, w.shared.auditAt)
}

func (w *Worker) obey() {
	if !w.mailbox.pending.Load() {
		return
	}
	for _, order := range w.mailbox.take() {
		w.latest = route{}
		order(w)
	}
	w.latest = route{}
}

// expire acts on the deadlines that have passed.
func (w *Worker) expire() {
	if len(w.dying) > 0 {
		w.expireDrains()
	}
	if deadline.Due(w.shared.auditAt, w.now) {
		w.shared.audit()
	}
}

// fatal stops the worker; the daemon will close the Path and open the port anew.
func (w *Worker) fatal(cause error) {
	if !w.stopped {
		w.stopped = true
		w.path.outbox.post(Event{Type: Fatal, Worker: w.number, Err: cause})
	}
}

func (w *Worker) dropTx(reason stats.Drop) { w.stats.TxDrops[reason].Add(1) }

func (w *Worker) dropRx(reason stats.Drop) { w.stats.RxDrops[reason].Add(1) }
