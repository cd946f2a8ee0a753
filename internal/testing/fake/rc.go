package fake

import (
	"time"

	"ipoibd/verbs"
)

const (
	rnrForever = 7
	psnMask    = 1<<24 - 1
	// longCopy is the size from which an immediate fabric copies without its lock, so
	// that the receiver can work meanwhile.
	longCopy = 4096
)

const statusRemoteOperation verbs.Status = 11

// tooLongStatuses returns how the receive and the send of an oversized message fail.
// SoftRoCE does not name the cause.
func (p *Personality) tooLongStatuses() (receive, send verbs.Status) {
	if p.SoftRoCE {
		return verbs.StatusLocalOperation, statusRemoteOperation
	}
	return verbs.StatusLocalLength, verbs.StatusRemoteInvalid
}

// outcome is what became of one message.
type outcome uint8

const (
	arrived outcome = iota
	vanished
	notReady
	tooLong
)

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

// after goes on with do when d has passed, unless the QP stops sending first.
func (q *QP) after(d time.Duration, do func(*QP)) {
	q.active = true
	epoch := q.epoch
	q.fabric.schedule(d, func() {
		if q.epoch == epoch && !q.device.broken {
			q.active = false
			do(q)
		}
	})
}

// addressee is the QP that q's packets reach, in whatever state.
func (q *QP) addressee() *QP {
	if to := q.fabric.route(q.adapter, &q.attr.Path); to != nil {
		return to.qp(q.attr.DestQPN)
	}
	return nil
}

// peer is the QP that takes q's packets and whose answers come back, if any.
func (q *QP) peer() *QP {
	p := q.addressee()
	if p == nil || !p.ready(q) || p.addressee() != q || p.attr.RecvPSN&psnMask != q.attr.SendPSN&psnMask {
		return nil
	}
	return p
}

// attempt is the arrival of a burst of messages. One answer covers them all.
func (q *QP) attempt() {
	f, p := q.fabric, q.peer()
	if p == nil {
		q.timeOut()
		return
	}
	result := arrived
	for burst := 1 + f.rng.IntN(32); burst > 0 && result == arrived && q.delivered < q.sends.len; burst-- {
		result = q.deliver(p, f.chance(f.wire.Loss))
	}
	if !q.adapter.connected() || f.chance(f.wire.Loss) {
		q.timeOut()
		return
	}
	wait := rnrWait(p.attr.MinRNRTimer)
	q.after(f.delay(), func(q *QP) { q.answered(result, wait) })
}

func (q *QP) answered(result outcome, rnr time.Duration) {
	q.acknowledge()
	switch {
	case result == arrived:
		q.transmit()
	case result == vanished:
		q.timeOut()
	case result == tooLong:
		q.abort(q.refusal)
	case q.attr.RNRRetry != rnrForever && q.rnrRetries == q.attr.RNRRetry:
		q.abort(verbs.StatusRNRRetryExceeded)
	default:
		q.retries = 0
		q.rnrRetries++
		// A timer of microseconds would cost a simulation dear and show nothing more.
		if q.attr.RNRRetry == rnrForever {
			rnr = max(rnr, time.Millisecond<<min(q.rnrRetries/4, 4))
		}
		q.after(rnr, (*QP).attempt)
	}
}

func (q *QP) acknowledge() {
	for q.done < q.delivered {
		q.complete(verbs.StatusSuccess)
		q.retries, q.rnrRetries = 0, 0
	}
}

func (q *QP) timeOut() {
	if q.attr.AckTimeout == 0 {
		q.active = true // Zero means that the adapter waits for ever.
		return
	}
	q.after(4096*time.Nanosecond<<q.attr.AckTimeout, func(q *QP) {
		if q.retries == q.attr.RetryCount {
			q.abort(verbs.StatusRetryExceeded)
			return
		}
		q.retries++
		q.attempt()
	})
}

func (q *QP) abort(status verbs.Status) {
	q.complete(status)
	q.fail()
}

// sendNow is attempt for an immediate fabric.
func (q *QP) sendNow() {
	q.active = true
	for q.state == verbs.StateRTS && q.done < q.sends.len {
		result := vanished
		p := q.peer()
		if p != nil {
			result = q.deliver(p, false)
		} else if p = q.addressee(); p != nil && p.state == verbs.StateInit {
			result = notReady
		}
		switch result {
		case arrived:
			q.acknowledge()
		case vanished:
			q.abort(verbs.StatusRetryExceeded)
		case tooLong:
			q.abort(q.refusal)
		case notReady:
			q.active, q.waiting = false, true
			p.receives.waiting.push(q)
			return
		}
	}
	q.active = false
}

// deliver brings q's next message to p. If one of its packets is lost, those before it arrive.
func (q *QP) deliver(p *QP, lossy bool) outcome {
	message := q.read(q.sends.at(q.delivered))
	packet := q.attr.PathMTU.Bytes()
	long := len(message) > packet
	if lossy && (!long || q.fabric.chance(float64(packet)/float64(len(message)))) {
		return vanished
	}
	if p.state == verbs.StateRTR && !p.heard && !p.adapter.personality.SoftRoCE {
		p.device.raise(verbs.Event{Type: verbs.EventCommEstablished, QPN: p.qpn})
	}
	p.heard = true
	if !p.take() {
		return notReady
	}
	if long && q.adapter.cutNext {
		q.adapter.cutNext, q.adapter.unplugged, lossy = false, true, true
	}
	if lossy {
		copy(p.held.bytes, message[:packet])
		return vanished
	}
	if len(message) > len(p.held.bytes) {
		var status verbs.Status
		status, q.refusal = p.adapter.personality.tooLongStatuses()
		p.received(failed(status))
		p.fail()
		return tooLong
	}
	q.fill(p, message)
	if !p.holding || q.state != verbs.StateRTS {
		return arrived // One end failed during the copy, and its flush has said so.
	}
	p.received(verbs.Completion{Len: uint32(len(message))})
	if observe := p.adapter.onMessage; observe != nil {
		observe(message)
	}
	p.receives.filled++
	q.delivered++
	q.attr.SendPSN++
	p.attr.RecvPSN++
	return arrived
}

func (q *QP) fill(p *QP, message []byte) {
	f, into := q.fabric, p.held.bytes
	if !f.immediate || len(message) < longCopy {
		copy(into, message)
		return
	}
	q.copying, p.filling = true, true
	f.mu.Unlock()
	copy(into, message)
	f.mu.Lock()
	q.copying, p.filling = false, false
	f.copied.Broadcast()
}
