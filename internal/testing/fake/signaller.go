package fake

import (
	"time"

	"ipoibd/internal/rdma/signalling"
	"ipoibd/verbs"
)

// Signaller wraps another. Its calls fail as the adapter's faults say, and an ID that is
// used after its release, or released twice, is a violation.
type Signaller struct {
	inner   signalling.Signaller
	adapter *Adapter
	held    map[signalling.ID]bool
}

var _ signalling.Signaller = (*Signaller)(nil)

// Watch puts s under the adapter's faults and checks.
func (a *Adapter) Watch(s signalling.Signaller) *Signaller {
	return &Signaller{inner: s, adapter: a, held: map[signalling.ID]bool{}}
}

// Held is the number of IDs that have yet to be released.
func (s *Signaller) Held() int { return len(s.held) }

func (s *Signaller) inject(call Call) error {
	defer s.adapter.fabric.lock().Unlock()
	return s.adapter.inject(call)
}

func (s *Signaller) use(id signalling.ID) {
	if !s.held[id] {
		defer s.adapter.fabric.lock().Unlock()
		s.adapter.violate("signalling ID %d used after its release", id)
	}
}

func (s *Signaller) call(call Call, id signalling.ID, do func(signalling.ID) error) error {
	s.use(id)
	if err := s.inject(call); err != nil {
		return err
	}
	return do(id)
}

// Poll implements signalling.Signaller.
func (s *Signaller) Poll(now time.Time, admit bool) (signalling.Event, bool, error) {
	if err := s.inject(CallSignalPoll); err != nil {
		return signalling.Event{}, false, err
	}
	event, ok, err := s.inner.Poll(now, admit)
	if ok && event.Type == signalling.Requested {
		s.held[event.ID] = true
	}
	return event, ok, err
}

// Deadline implements signalling.Signaller.
func (s *Signaller) Deadline() time.Time { return s.inner.Deadline() }

// Resolve implements signalling.Signaller.
func (s *Signaller) Resolve(target signalling.Target) (signalling.ID, error) {
	if err := s.inject(CallResolve); err != nil {
		return 0, err
	}
	id, err := s.inner.Resolve(target)
	if err == nil {
		s.held[id] = true
	}
	return id, err
}

// QPAttr implements signalling.Signaller.
func (s *Signaller) QPAttr(id signalling.ID, state verbs.QPState) (verbs.QPAttr, error) {
	s.use(id)
	if err := s.inject(CallQPAttr); err != nil {
		return verbs.QPAttr{}, err
	}
	return s.inner.QPAttr(id, state)
}

// Connect implements signalling.Signaller.
func (s *Signaller) Connect(id signalling.ID, p signalling.Params) error {
	return s.call(CallConnect, id, func(id signalling.ID) error { return s.inner.Connect(id, p) })
}

// Establish implements signalling.Signaller.
func (s *Signaller) Establish(id signalling.ID) error {
	return s.call(CallEstablish, id, s.inner.Establish)
}

// Accept implements signalling.Signaller.
func (s *Signaller) Accept(id signalling.ID, p signalling.Params) error {
	return s.call(CallAccept, id, func(id signalling.ID) error { return s.inner.Accept(id, p) })
}

// Reject implements signalling.Signaller.
func (s *Signaller) Reject(id signalling.ID, privateData []byte) error {
	return s.call(CallReject, id, func(id signalling.ID) error { return s.inner.Reject(id, privateData) })
}

// NotifyData implements signalling.Signaller.
func (s *Signaller) NotifyData(id signalling.ID) error {
	return s.call(CallNotifyData, id, s.inner.NotifyData)
}

// Disconnect implements signalling.Signaller.
func (s *Signaller) Disconnect(id signalling.ID) error {
	return s.call(CallDisconnect, id, s.inner.Disconnect)
}

// Abandon implements signalling.Signaller.
func (s *Signaller) Abandon(id signalling.ID) {
	s.use(id)
	delete(s.held, id)
	s.inner.Abandon(id)
}

// Release implements signalling.Signaller.
func (s *Signaller) Release(id signalling.ID) {
	s.use(id)
	delete(s.held, id)
	s.inner.Release(id)
}

// Close implements signalling.Signaller.
func (s *Signaller) Close() error {
	clear(s.held)
	return s.inner.Close()
}
