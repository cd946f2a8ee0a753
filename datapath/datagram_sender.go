package datapath

import (
	"time"

	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// minDatagramRetry is the soonest that a worker looks again for its datagrams' completions.
const minDatagramRetry = 100 * time.Microsecond

// datagramSender is one sender's use of the UD queue pair, which all senders share. Its datagrams
// are made in its own send slots, and it takes the lock only to post and to poll. One send queue
// serves every destination, since a datagram's completion depends on none.
type datagramSender struct {
	*half
	ud       *datagrams
	outbound sendQueue
	chain    [datagramChain]verbs.Send

	// The shared completion queue wakes nobody, so what waits for it waits for a timer.
	retry   time.Duration
	retryAt time.Time // zero: nothing waits
}

func newDatagramSender(pool *sendPool) datagramSender {
	// Stuck connections must leave it enough to keep a link busy.
	assured := max(pool.buffers.reserve/4, 2)
	return datagramSender{
		half: pool.half, ud: pool.path.datagrams, retry: minDatagramRetry,
		outbound: newSendQueue(pool, pool.path.plan.datagrams, assured, 0),
	}
}

// collect frees the datagrams that have left, and reports whether there were any.
func (s *datagramSender) collect() bool {
	q := &s.outbound
	if q.posted == 0 {
		return false
	}
	var last *message
	for m, completed := q.sent.head, s.ud.poll(); m != nil && m.sequence <= completed; m = m.next {
		last = m
	}
	if last != nil {
		q.complete(last)
	}
	// The timer seeks the period at which some have left and some have not.
	switch {
	case q.posted == 0:
		s.retry = max(s.retry/2, minDatagramRetry)
	case last == nil && !s.retryAt.IsZero() && !s.now.Before(s.retryAt):
		s.retry = min(s.retry*2, sendCheckPeriod)
	}
	return last != nil
}

// flush posts what the window allows.
func (s *datagramSender) flush() {
	q := &s.outbound
	q.schedule()
	for q.ready.head != nil && s.post() {
		continue
	}
	q.settle()
	if s.retryAt = (time.Time{}); q.waiting() {
		s.retryAt = s.now.Add(s.retry)
	} else if q.empty() {
		s.retry = minDatagramRetry
	}
}

// post hands over one chain, and reports whether the queue pair had room for any of it.
func (s *datagramSender) post() bool {
	q := &s.outbound
	to := q.ready.head.to
	n, last, open := s.ud.postShared(to.datagram, q.chain(s.chain[:]))
	if !open {
		for q.ready.head != nil && q.ready.head.to == to {
			q.dropFirst(&q.ready)
			s.dropTx(stats.DropUnreachable)
		}
		return true
	}
	bytes := 0
	for i := range n {
		m := q.markSent()
		m.sequence = last - uint64(n-1-i)
		bytes += m.bytes
	}
	s.tally.carried(byDatagram, to.peer, n, bytes, n)
	return n > 0
}
