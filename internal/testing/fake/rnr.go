package fake

import "time"

const (
	rnrForever = 7
	// A sender that was refused dozeAfter times in a row dozes, for up to longestDoze.
	dozeAfter, longestDoze = 8, 16 * time.Millisecond
)

// doze stands for the retries that an empty receive queue is sure to refuse, which with a timer
// of microseconds would cost a simulation dear. The sender keeps their rhythm, so the first retry
// that can succeed comes just when it would have.
type doze struct {
	since  time.Time     // zero unless the sender dozes
	period time.Duration // from one retry to the next
	listed bool          // in the receive queue's waiting
}

// rnrWait decodes an RNR timer: 0 is the longest, and from 2 on the wait doubles every two codes.
func rnrWait(code uint8) time.Duration {
	switch code &= 31; code {
	case 0:
		code = 32
	case 1:
		return 10 * time.Microsecond
	}
	return time.Duration(2+code%2) * 5 * time.Microsecond << (code / 2)
}

// refused sends again after the wait that p, which was not ready, has asked for.
func (q *QP) refused(p *QP, wait time.Duration) {
	f := q.fabric
	q.retries, q.rnrRetries = 0, min(q.rnrRetries+1, dozeAfter)
	retry := wait + f.delay()
	if q.rnrRetries == dozeAfter && p.receives.posted.len == 0 {
		period := retry + f.delay()
		if !q.doze.listed {
			p.receives.waiting.push(q)
		}
		q.doze = doze{since: f.now.Add(retry), period: period, listed: true}
		retry += longestDoze / period * period
	}
	q.after(retry, (*QP).retry)
}

func (q *QP) retry() {
	q.doze.since = time.Time{}
	q.cross()
}

// rouse tells a sender that the queue which refused it has changed.
func (q *QP) rouse() {
	if q.fabric.immediate {
		q.waiting = false
		q.transmit()
		return
	}
	d := q.doze
	if q.doze = (doze{}); d.since.IsZero() {
		return
	}
	next := d.since.Sub(q.fabric.callerTime())
	if next < 0 {
		next = (next%d.period + d.period) % d.period
	}
	q.epoch++
	q.after(next, (*QP).retry)
}
