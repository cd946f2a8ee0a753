package fake

import (
	"time"

	"ipoibd/verbs"
)

const (
	psnMask = 1<<24 - 1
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

// after goes on with do when d has passed, unless the QP stops sending first.
func (q *QP) after(d time.Duration, do func(*QP)) {
	q.active = true
	q.meanwhile(d, func(q *QP) {
		q.active = false
		do(q)
	})
}

// meanwhile is after for something that does not hold up the sends.
func (q *QP) meanwhile(d time.Duration, do func(*QP)) {
	epoch := q.epoch
	q.fabric.schedule(d, func() {
		if q.epoch == epoch && !q.device.broken {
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

// attempt is the arrival of a burst of messages, which one answer covers. On a wire with a
// rate they arrive one by one, and the next does not wait for the answer.
func (q *QP) attempt() {
	f, p := q.fabric, q.peer()
	if p == nil {
		q.timeOut()
		return
	}
	result, burst := arrived, 1
	if f.wire.Rate == 0 {
		burst += f.rng.IntN(32)
	}
	for ; burst > 0 && result == arrived && q.delivered < q.sends.len; burst-- {
		result = q.deliver(p, f.chance(f.wire.Loss))
	}
	switch {
	case !q.adapter.connected() || f.chance(f.wire.Loss):
		q.timeOut()
	case result == arrived && f.wire.Rate != 0:
		count := q.retired + uint64(q.delivered)
		q.meanwhile(f.delay(), func(q *QP) { q.acknowledgeFirst(count) })
		q.transmit()
	default:
		wait := rnrWait(p.attr.MinRNRTimer)
		q.after(f.delay(), func(q *QP) { q.answered(result, p, wait) })
	}
}

func (q *QP) answered(result outcome, by *QP, rnr time.Duration) {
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
		q.refused(by, rnr)
	}
}

func (q *QP) acknowledge() { q.acknowledgeFirst(q.retired + uint64(q.delivered)) }

// acknowledgeFirst completes what is left of the first count sends of the QP's life.
func (q *QP) acknowledgeFirst(count uint64) {
	for q.retired+uint64(q.done) < count {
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
		q.cross()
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
	if !p.holding && !p.receives.offers(q.fabric.now) || !p.take() {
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
