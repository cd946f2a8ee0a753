package datapath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// auditPeriod is how often a worker looks for lost buffers while some may be lost.
const auditPeriod = 100 * time.Millisecond

// sequence numbers the posts to an SRQ, from 1.
type sequence uint64

// sharedQueue is a receiver's SRQ.
//
// SoftRoCE in Linux 6.12 never returns the buffer that a queue pair was filling when it was
// destroyed. Such a buffer cannot be asked about, but it can be proved lost. An SRQ hands
// out buffers in the order of posting, and a queue pair completes them in that order too. So
// a buffer has been taken once a later one has completed, and no living queue pair holds it
// if each has completed a later one, or was attached after it was known to be taken.
type sharedQueue struct {
	*half
	unpacker *unpacker

	srq      hca.SRQ
	first    slot
	buffers  []sharedBuffer
	unposted []slot
	byQPN    map[verbs.QPN]*Conn
	chain    []verbs.Recv
	posted   atomic.Int32 // buffers, for Path.Usage

	lastPosted    sequence
	lastCompleted sequence // the highest

	// mayBeLostUpTo is lastPosted as of the latest end of a queue pair that may have lost one.
	mayBeLostUpTo sequence
	// seal is written at the start of each buffer as it is posted. While it is whole, no
	// message has begun there. It is random, so that no peer can send it.
	seal      uint64
	auditAt   time.Time
	exhausted bool // reported, and not yet replaced
}

type sharedBuffer struct {
	posted     sequence // zero while it is ours
	generation generation
}

func (q *sharedQueue) init(h *half, u *unpacker) {
	q.half, q.unpacker = h, u
	q.first, q.buffers = h.path.plan.firstReceiveSlot(h.worker.number), make([]sharedBuffer, h.path.plan.ReceiveSlots)
	q.byQPN, q.seal = map[verbs.QPN]*Conn{}, rand.Uint64()
}

func (q *sharedQueue) open() error {
	srq, err := q.path.cfg.Device.CreateSRQ(len(q.buffers))
	if err != nil {
		return err
	}
	q.use(srq)
	return q.post()
}

// replace destroys an SRQ that has no users, and carries on with srq.
func (q *sharedQueue) replace(srq hca.SRQ) {
	if err := q.srq.Close(); err != nil {
		q.worker.fatal(errors.Join(fmt.Errorf("replacing the shared receive queue: %w", err), q.srq.Close()))
	}
	q.use(srq)
	q.stats.Count(stats.EventSRQRebuilt)
}

// use makes srq the queue, in place of one that is destroyed, and all buffers ours.
func (q *sharedQueue) use(srq hca.SRQ) {
	q.srq, q.unposted = srq, q.unposted[:0]
	for i := range q.buffers {
		q.takeBack(q.first + slot(i))
	}
	q.mayBeLostUpTo, q.auditAt, q.exhausted = 0, time.Time{}, false
}

// takeBack lists a buffer to be posted. A second completion of its last post will not match.
func (q *sharedQueue) takeBack(s slot) {
	b := &q.buffers[s-q.first]
	if b.posted != 0 {
		q.posted.Add(-1)
	}
	b.posted, b.generation = 0, b.generation.next()
	q.unposted = append(q.unposted, s)
}

func (q *sharedQueue) post() error {
	chain := q.chain[:0]
	for _, s := range q.unposted {
		binary.NativeEndian.PutUint64(q.path.arena.slot(s)[frameAt:], q.seal)
		chain = append(chain, q.path.arena.receiveRequest(tag{request: requestSharedRecv, generation: q.buffers[s-q.first].generation, slot: s}))
	}
	q.chain = chain
	n, err := q.srq.PostRecv(chain)
	for _, s := range q.unposted[:n] {
		q.lastPosted++
		q.buffers[s-q.first].posted = q.lastPosted
	}
	q.posted.Add(int32(n))
	q.unposted = q.unposted[:copy(q.unposted, q.unposted[n:])]
	return err
}

func (q *sharedQueue) attach(c *Conn) {
	c.clearedUpTo = q.lastCompleted
	q.byQPN[c.qp.QPN()] = c
}

// connOf returns the connection that a completion belongs to, or nil if either is stale.
func (q *sharedQueue) connOf(t tag, done *polled) *Conn {
	if q.buffers[t.slot-q.first].generation != t.generation {
		return nil
	}
	return q.byQPN[done.QPN]
}

func (q *sharedQueue) completed(t tag, done *polled) {
	b := &q.buffers[t.slot-q.first]
	if b.generation != t.generation {
		q.stats.Count(stats.EventStaleCompletion)
		return
	}
	q.lastCompleted = max(q.lastCompleted, b.posted)
	if c := q.byQPN[done.QPN]; c != nil {
		c.clearedUpTo = b.posted
		q.unpacker.received(c, t.slot, done)
	} else if done.Status == verbs.StatusSuccess && done.left != 0 {
		q.dropRx(stats.DropStale)
	}
	q.takeBack(t.slot)
	if q.mayBeLostUpTo != 0 && q.auditAt.IsZero() {
		q.auditAt = q.now.Add(auditPeriod)
	}
}

// release forgets a destroyed queue pair, which may have taken one buffer with it.
func (q *sharedQueue) release(c *Conn, how stats.Reap) {
	if q.byQPN[c.qp.QPN()] == c { // the number may already serve a successor
		delete(q.byQPN, c.qp.QPN())
	}
	// Without Last WQE Reached, the marker may have overtaken the flush of a buffer.
	unproven := how == stats.ReapForced || how != stats.ReapImmediate && !c.sawLastWQE
	// On any device, senders that died in mid-message may hold every buffer, and stall the living.
	if unproven || q.path.cfg.Device.Attr().SoftRoCE || q.isEmpty() {
		q.mayBeLostUpTo = q.lastPosted
	}
	if q.mayBeLostUpTo != 0 {
		q.auditAt = q.now.Add(auditPeriod)
	}
}

func (q *sharedQueue) isSealed(i int) bool {
	return binary.NativeEndian.Uint64(q.path.arena.slot(q.first + slot(i))[frameAt:]) == q.seal
}

// isEmpty reports whether a message has begun in the buffer that was posted last.
func (q *sharedQueue) isEmpty() bool {
	newest, last := sequence(0), 0
	for i, b := range q.buffers {
		if b.posted > newest {
			newest, last = b.posted, i
		}
	}
	return !q.isSealed(last)
}

// audit takes back the buffers that are proved lost, and acts if too many more may be.
func (q *sharedQueue) audit() {
	q.auditAt = time.Time{}
	unheldUpTo := q.lastCompleted
	var laggard *Conn
	for _, c := range q.byQPN {
		if c.clearedUpTo < unheldUpTo || laggard != nil && c.clearedUpTo == unheldUpTo && c.index < laggard.index {
			unheldUpTo, laggard = c.clearedUpTo, c
		}
	}
	overtaken, begun, sealed := 0, 0, 0
	for i, b := range q.buffers {
		switch {
		case b.posted == 0 || b.posted > q.mayBeLostUpTo:
		case b.posted < unheldUpTo:
			q.stats.Count(stats.EventBufferRecovered)
			q.takeBack(q.first + slot(i))
		case b.posted < q.lastCompleted:
			overtaken++
		case !q.isSealed(i):
			begun++
		default:
			sealed++
		}
	}
	switch outbox := &q.path.outbox; {
	case overtaken+begun+sealed == 0:
		q.mayBeLostUpTo = 0
	case q.exhausted:
	case overtaken+begun == len(q.buffers):
		// The queue is empty, so no completion would ever prove anything.
		q.exhausted = true
		outbox.post(Event{Type: SRQExhausted, Worker: q.worker.number})
	case laggard != nil && overtaken > len(q.buffers)/4 && !laggard.isSuspect:
		// A probe would clear it, but we cannot spare so many buffers until then.
		laggard.isSuspect = true
		outbox.post(Event{Type: HoldsBuffers, Worker: q.worker.number, Conn: laggard})
	}
}

// srqState is the control goroutine's view of a worker's SRQ.
type srqState struct {
	srq       hca.SRQ
	users     int // inbound queue pairs
	exhausted bool
}

// renewSRQ replaces an exhausted SRQ before a queue pair is made on it. Destroying an SRQ
// that has no users frees all its buffers, whatever became of them.
func (p *Path) renewSRQ(worker int) error {
	state := &p.srqs[worker]
	switch {
	case !state.exhausted:
		return nil
	case state.users > 0:
		return errors.New("the shared receive queue is about to be replaced")
	}
	srq, err := p.cfg.Device.CreateSRQ(p.plan.ReceiveSlots)
	if err != nil {
		return err
	}
	*state = srqState{srq: srq}
	q := &p.workers[worker].receiver.shared
	q.mailbox.post(func() { q.replace(srq) })
	return nil
}
