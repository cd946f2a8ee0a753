package ibcm

import (
	"encoding/binary"
	"fmt"
	"slices"

	"ipoibd/internal/rdma/signalling"
	"ipoibd/verbs"
)

// maxRetryCount is the most that the 3-bit retry fields hold.
const maxRetryCount = 7

// lookUp returns a connection for a call that, if any states are given, needs one of them.
func (m *CM) lookUp(call string, id signalling.ID, states ...state) (*conn, error) {
	c := m.byID[id]
	if c == nil {
		return nil, fmt.Errorf("%s: no connection %d", call, id)
	}
	if len(states) > 0 && !slices.Contains(states, c.state) {
		return nil, fmt.Errorf("%s: the connection's state is %q", call, c.state)
	}
	return c, nil
}

func putPrivate(field, data []byte) error {
	if copy(field, data) < len(data) {
		return fmt.Errorf("%d bytes of private data where %d fit", len(data), len(field))
	}
	return nil
}

// Resolve implements signalling.Signaller. The target's Path and QPN are all that it needs.
func (m *CM) Resolve(target signalling.Target) (signalling.ID, error) {
	if m.err != nil {
		return 0, m.err
	}
	if target.QPN == 0 || target.Path.MTU == 0 {
		return 0, fmt.Errorf("dial %v: its path or its QPN is not known", target.Path.Vector.DGID)
	}
	c := m.newConn(m.withOurClass(target.Path))
	c.dialled, c.service = true, serviceLinux|serviceID(target.QPN)
	c.ackTimeout, c.maxResends = m.ackTimeoutFor(c.path), m.cfg.Retries
	lifetime := min(timeout(c.path.PacketLifetime), maxPeerTimeout)
	c.interval = timeout(m.cfg.ResponseTimeout).duration() + 2*lifetime.duration()
	m.report(c, signalling.Event{Type: signalling.Resolved})
	return c.id, nil
}

// QPAttr implements signalling.Signaller. The RNR timer is the caller's to choose.
func (m *CM) QPAttr(id signalling.ID, to verbs.QPState) (verbs.QPAttr, error) {
	c, err := m.lookUp("queue pair attributes", id)
	if err != nil {
		return verbs.QPAttr{}, err
	}
	attr := verbs.QPAttr{State: to}
	switch known := c.remote.commID != 0; {
	case to == verbs.StateInit:
		attr.Port, attr.PKeyIndex = m.cfg.Binding.Port, m.cfg.Binding.PKeyIndex
	case to == verbs.StateRTR && known:
		attr.Path, attr.PathMTU, attr.DestQPN, attr.RecvPSN = c.path.Vector, c.path.MTU, c.remote.qpn, c.local.psn
	case to == verbs.StateRTS && known:
		attr.SendPSN, attr.AckTimeout, attr.RetryCount, attr.RNRRetry = c.remote.psn, c.ackTimeout, c.retryCount, c.rnrRetry
	default:
		return verbs.QPAttr{}, fmt.Errorf("no attributes for %v while the connection's state is %q", to, c.state)
	}
	return attr, nil
}

// Connect implements signalling.Signaller.
func (m *CM) Connect(id signalling.ID, p signalling.Params) error {
	c, err := m.lookUp("connect", id, idle)
	if err != nil {
		return err
	}
	c.local.qpn, c.retryCount, c.tid = p.QPN, min(p.RetryCount, maxRetryCount), m.newTID()
	r := &req{
		sender: c.local.commID, service: c.service, guid: c.local.guid,
		qpn: p.QPN, psn: c.local.psn, srq: p.SRQ,
		transport: transportRC, retryCount: c.retryCount, rnrRetry: min(p.RNRRetry, maxRetryCount),
		acceptorTimeout: timeout(m.cfg.ResponseTimeout), diallerTimeout: timeout(m.cfg.ResponseTimeout),
		maxResends: c.maxResends,
	}
	m.describePath(c, r)
	if err := putPrivate(r.private[:], p.PrivateData); err != nil {
		return err
	}
	return m.ask(c, r, reqSent)
}

// Establish implements signalling.Signaller. The RTU repeats the REQ's private data, since
// RFC 4755 §6 wants it in every message of the set-up.
func (m *CM) Establish(id signalling.ID) error {
	c, err := m.lookUp("establish", id, repReceived)
	if err != nil {
		return err
	}
	ready := &rtu{ends: c.ends()}
	if r, ok := c.last.(*req); ok {
		copy(ready.private[:], r.private[:])
	}
	if err := m.send(c.peer(), c.tid, ready); err != nil {
		return err
	}
	c.state, c.last = established, ready
	return nil
}

// Accept implements signalling.Signaller. The RNR retry count is at least 1: Linux would
// otherwise drop its connection the first time that we have no buffer posted.
func (m *CM) Accept(id signalling.ID, p signalling.Params) error {
	c, err := m.lookUp("accept", id, reqReceived)
	if err != nil {
		return err
	}
	c.local.qpn = p.QPN
	r := &rep{
		ends: c.ends(), guid: c.local.guid, qpn: p.QPN, psn: c.local.psn, srq: p.SRQ,
		ackDelay: ackDelay, rnrRetry: min(max(p.RNRRetry, 1), maxRetryCount),
	}
	if err := putPrivate(r.private[:], p.PrivateData); err != nil {
		return err
	}
	return m.ask(c, r, repSent)
}

// Reject implements signalling.Signaller. It also refuses a REP.
func (m *CM) Reject(id signalling.ID, privateData []byte) error {
	c, err := m.lookUp("reject", id, reqReceived, repReceived)
	if err != nil {
		return err
	}
	r := &rej{reason: signalling.RejectConsumer}
	if err := putPrivate(r.private[:], privateData); err != nil {
		return err
	}
	m.reject(c, r)
	return nil
}

// reject addresses and sends a REJ, which ends c.
func (m *CM) reject(c *conn, r *rej) {
	r.ends, r.about = c.ends(), aboutOther
	if c.state == reqReceived {
		r.about = aboutREQ
	} else if c.dialled && c.remote.commID != 0 {
		r.about = aboutREP
	}
	c.last = r
	m.tell(c.peer(), c.tid, r)
	m.enterTimewait(c)
}

// giveUp ends a set-up that had no answer. We may not know the peer's ID, so the REJ
// carries our GUID, by which the peer finds the connection.
func (m *CM) giveUp(c *conn) {
	r := &rej{reason: signalling.RejectTimeout, infoLen: 8}
	binary.BigEndian.PutUint64(r.info[:], uint64(c.local.guid))
	m.reject(c, r)
}

// NotifyData implements signalling.Signaller. An Established event follows, as for an RTU.
func (m *CM) NotifyData(id signalling.ID) error {
	c, err := m.lookUp("notify", id)
	if err == nil {
		m.confirm(c)
	}
	return err
}

// confirm takes note that our REP arrived.
func (m *CM) confirm(c *conn) {
	if c.state == repSent {
		m.stopResending(c)
		c.state = established
		m.report(c, signalling.Event{Type: signalling.Established})
	}
}

// Disconnect implements signalling.Signaller. It does nothing if the connection is ending
// or has ended. A set-up may be disconnected once the REP is out, since data can follow that.
func (m *CM) Disconnect(id signalling.ID) error {
	c, err := m.lookUp("disconnect", id, repReceived, repSent, established, dreqSent, dreqReceived, timewait)
	switch {
	case err != nil || c.state == dreqSent || c.state == timewait:
		return err
	case c.state == dreqReceived:
		m.hangUp(c)
		return nil
	default:
		c.tid = m.newTID()
		return m.ask(c, &dreq{ends: c.ends(), recipientQPN: c.remote.qpn}, dreqSent)
	}
}

// Abandon implements signalling.Signaller. A resend of the REQ is then a new request.
// The caller counts the drop.
func (m *CM) Abandon(id signalling.ID) {
	c := m.byID[id]
	if c == nil || c.state != reqReceived {
		m.Release(id)
		return
	}
	m.forget(c)
	delete(m.byID, id)
}

// Release implements signalling.Signaller.
func (m *CM) Release(id signalling.ID) {
	if c := m.byID[id]; c != nil {
		m.hangUp(c)
		delete(m.byID, id)
	}
}

// hangUp ends c with the one message that its state calls for, and waits for no answer.
func (m *CM) hangUp(c *conn) {
	switch c.state {
	case idle:
		m.forget(c)
	case reqSent:
		m.giveUp(c)
	case reqReceived, repReceived, repSent:
		m.reject(c, &rej{reason: signalling.RejectConsumer})
	case established:
		m.tell(c.peer(), m.newTID(), &dreq{ends: c.ends(), recipientQPN: c.remote.qpn})
		m.enterTimewait(c)
	case dreqReceived:
		m.tell(c.peer(), c.tid, &drep{c.ends()})
		m.enterTimewait(c)
	case dreqSent:
		m.enterTimewait(c)
	case timewait:
	}
}
