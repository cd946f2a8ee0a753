package ibcm

import (
	"time"

	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
)

// timeout is InfiniBand's code for a duration of 4.096 µs × 2^n.
type timeout uint8

func (t timeout) duration() time.Duration { return 4096 * time.Nanosecond << t }

const (
	maxTimeoutCode = 31

	// The bounds on the waits that a peer may ask for.
	minPeerTimeout timeout = 14 // 67 ms
	maxPeerTimeout timeout = 24 // 69 s

	// maxTimewait bounds the ended connections that are remembered; the oldest makes room.
	maxTimewait = 4096
)

// ask sends a message that needs an answer, moves c to next, and resends until it leaves
// that state. After an error c is in the state that it was in.
func (m *CM) ask(c *conn, msg message, next state) error {
	if err := m.send(c.peer(), c.tid, msg); err != nil {
		return err
	}
	c.state, c.last, c.resendsLeft, c.extended = next, msg, c.maxResends, false
	m.resendAfter(c, c.interval)
	return nil
}

// resendAfter sets c's timer. Of those that are due together, the oldest connection goes first.
func (m *CM) resendAfter(c *conn, wait time.Duration) {
	m.resends.Set(&c.resendTimer, c, m.now.Add(wait), uint64(c.id))
}

func (m *CM) stopResending(c *conn) { m.resends.Stop(&c.resendTimer) }

func (m *CM) resend(c *conn) {
	m.cfg.Stats.Count(stats.EventCMResend)
	m.tell(c.peer(), c.tid, c.last)
}

func (m *CM) resendDue() {
	for c := range m.resends.Due(m.now) {
		switch {
		case c.resendsLeft > 0:
			c.resendsLeft--
			m.resend(c)
			m.resendAfter(c, c.interval)
		case c.state == dreqSent:
			m.end(c, signalling.Event{Type: signalling.Disconnected})
		default:
			m.giveUp(c)
			m.report(c, signalling.Event{Type: signalling.Failed, Err: ErrNoAnswer})
		}
	}
}

// end finishes a connection for a reason that the caller has yet to learn.
func (m *CM) end(c *conn, why signalling.Event) {
	m.enterTimewait(c)
	m.report(c, why)
}

// enterTimewait remembers c for two response timeouts, so that its late messages are not
// taken for those of a new connection.
func (m *CM) enterTimewait(c *conn) {
	m.retire(c)
	if len(m.timewait) == maxTimewait {
		m.forgetOldest()
	}
	c.state, c.timewaitEnd = timewait, m.now.Add(2*timeout(m.cfg.ResponseTimeout).duration())
	m.timewait = append(m.timewait, c)
}

func (m *CM) expireTimewait() {
	for len(m.timewait) > 0 && !m.timewait[0].timewaitEnd.After(m.now) {
		m.forgetOldest()
	}
}

func (m *CM) forgetOldest() {
	m.forget(m.timewait[0])
	m.timewait[0] = nil
	m.timewait = m.timewait[1:]
}
