package main

import (
	"slices"
	"time"

	"ipoibd/cm"
	"ipoibd/verbs"
)

// signaller is one end of a cm.Signaller between two nodes of one goroutine and one port. A real
// one would carry the same messages over the network, with package rdmacm or over a TCP connection,
// and would have to resend them.
type signaller struct {
	other  *signaller
	lastID *cm.SignalID // shared, so that both ends know a connection by one ID
	inbox  []cm.Event
	conns  map[cm.SignalID]*handshake

	way verbs.AddressVector // to the port, from itself
	mtu verbs.MTU
}

// handshake is what one end knows of a connection.
type handshake struct {
	theirs     cm.Params // from their REQ or REP
	retryCount uint8     // from the REQ, for both ends
	over       bool      // a REJ, a DREQ or a DREP has left this end
}

var _ cm.Signaller = (*signaller)(nil)

func newSignallers() (a, b *signaller) {
	lastID := new(cm.SignalID)
	a = &signaller{lastID: lastID, conns: map[cm.SignalID]*handshake{}}
	b = &signaller{lastID: lastID, conns: map[cm.SignalID]*handshake{}, other: a}
	a.other = b
	return a, b
}

// send delivers an event, unless the other end has released its connection.
func (s *signaller) send(event cm.Event) {
	if s.other.conns[event.ID] != nil {
		s.other.inbox = append(s.other.inbox, event)
	}
}

// finish sends a connection's last message, once.
func (s *signaller) finish(event cm.Event) {
	if h := s.conns[event.ID]; h != nil && !h.over {
		h.over = true
		s.send(event)
	}
}

// Poll leaves requests where they are until they are admitted.
func (s *signaller) Poll(_ time.Time, admit bool) (cm.Event, bool, error) {
	i := slices.IndexFunc(s.inbox, func(e cm.Event) bool { return admit || e.Type != cm.Requested })
	if i < 0 {
		return cm.Event{}, false, nil
	}
	event := s.inbox[i]
	s.inbox = slices.Delete(s.inbox, i, i+1)
	return event, true, nil
}

// Deadline is never, since no message is lost.
func (s *signaller) Deadline() time.Time { return time.Time{} }

func (s *signaller) Resolve(cm.Target) (cm.SignalID, error) {
	*s.lastID++
	id := *s.lastID
	s.conns[id] = &handshake{}
	s.inbox = append(s.inbox, cm.Event{Type: cm.Resolved, ID: id})
	return id, nil
}

// QPAttr fills in all that it knows, of which a queue pair takes what the state needs.
// Both ends start their packet sequence numbers from zero, where a real handshake would draw them.
func (s *signaller) QPAttr(id cm.SignalID, state verbs.QPState) (verbs.QPAttr, error) {
	h := s.conns[id]
	return verbs.QPAttr{
		State: state, Port: s.way.Port, Path: s.way, PathMTU: s.mtu,
		DestQPN: h.theirs.QPN, RetryCount: h.retryCount, RNRRetry: h.theirs.RNRRetry,
	}, nil
}

func (s *signaller) Connect(id cm.SignalID, p cm.Params) error {
	s.conns[id].retryCount = p.RetryCount
	s.other.conns[id] = &handshake{theirs: p, retryCount: p.RetryCount}
	s.send(cm.Event{Type: cm.Requested, ID: id, From: s.way.DGID, PrivateData: p.PrivateData})
	return nil
}

func (s *signaller) Accept(id cm.SignalID, p cm.Params) error {
	if dialler := s.other.conns[id]; dialler != nil {
		dialler.theirs = p
	}
	s.send(cm.Event{Type: cm.Replied, ID: id, PrivateData: p.PrivateData})
	return nil
}

func (s *signaller) Establish(id cm.SignalID) error {
	s.send(cm.Event{Type: cm.Established, ID: id})
	return nil
}

func (s *signaller) Reject(id cm.SignalID, privateData []byte) error {
	s.finish(cm.Event{Type: cm.Rejected, ID: id, Reason: cm.RejectConsumer, PrivateData: privateData})
	return nil
}

// NotifyData has no resends to stop.
func (s *signaller) NotifyData(cm.SignalID) error { return nil }

func (s *signaller) Disconnect(id cm.SignalID) error {
	s.finish(cm.Event{Type: cm.Disconnected, ID: id})
	return nil
}

// Abandon says nothing, so the dial times out and is made again.
func (s *signaller) Abandon(id cm.SignalID) {
	delete(s.conns, id)
	s.inbox = slices.DeleteFunc(s.inbox, func(e cm.Event) bool { return e.ID == id })
}

func (s *signaller) Release(id cm.SignalID) {
	s.finish(cm.Event{Type: cm.Disconnected, ID: id})
	s.Abandon(id)
}

func (s *signaller) Close() error {
	for id := range s.conns {
		s.Release(id)
	}
	return nil
}
