package umad

import (
	"errors"
	"sync"
	"sync/atomic"

	"ipoibd/internal/mad"
	"ipoibd/verbs"
)

const (
	maxQueued = 8192 // MADs, to all destinations
	maxLanes  = 256  // destinations being sent to at once
)

var errOutboxFull = errors.New("too many management datagrams are waiting to be sent")

type sender interface {
	send(mad.Address, *mad.Datagram) error
	close() error
}

type letter struct {
	to       mad.Address
	datagram mad.Datagram
}

// outbox keeps Send from blocking on RoCE. There the kernel looks up the destination's MAC
// address inside the write, for up to a second if the host is gone, and holds a lock that
// stops all other use of that descriptor. So each destination with MADs waiting gets a lane:
// a goroutine with a descriptor of its own, which sends them in order and then ends.
type outbox struct {
	open    func() (sender, error)
	running sync.WaitGroup
	closing atomic.Bool

	mu      sync.Mutex
	letters map[verbs.GID][]letter // has a key for each destination in a lane or in line
	line    []verbs.GID            // destinations that wait for a lane
	queued  int
	lanes   int
	spare   sender // saves the next lane from opening one
}

func newOutbox(open func() (sender, error)) *outbox {
	o := &outbox{open: open, letters: make(map[verbs.GID][]letter)}
	if s, err := open(); err == nil { // else the first lane tries again
		o.spare = s
	}
	return o
}

func (o *outbox) post(to mad.Address, d *mad.Datagram) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.queued == maxQueued {
		return errOutboxFull
	}
	waiting, known := o.letters[to.GID]
	o.letters[to.GID] = append(waiting, letter{to, *d})
	o.queued++
	switch {
	case known:
	case o.lanes == maxLanes:
		o.line = append(o.line, to.GID)
	default:
		s := o.spare
		o.spare = nil
		o.lanes++
		o.running.Go(func() { o.runLane(s, to.GID) })
	}
	return nil
}

// runLane sends to one destination, then to those in line. A MAD that cannot be sent is
// lost as if on the wire, and so are those behind it, which would each take as long to fail.
func (o *outbox) runLane(s sender, to verbs.GID) {
	if s == nil {
		if opened, err := o.open(); err == nil {
			s = opened
		}
	}
	failed := false
	for {
		o.mu.Lock()
		if failed {
			o.queued -= len(o.letters[to])
			o.letters[to] = nil
		}
		if len(o.letters[to]) == 0 {
			delete(o.letters, to)
			// At closing, a lane that has just waited in vain does not risk another second.
			if len(o.line) == 0 || failed && o.closing.Load() {
				o.endLaneAndUnlock(s)
				return
			}
			to, o.line = o.line[0], o.line[1:]
		}
		next := o.letters[to][0]
		o.letters[to] = o.letters[to][1:]
		o.queued--
		o.mu.Unlock()
		failed = s == nil || s.send(next.to, &next.datagram) != nil
	}
}

func (o *outbox) endLaneAndUnlock(s sender) {
	o.lanes--
	if o.spare == nil {
		o.spare, s = s, nil
	}
	o.mu.Unlock()
	if s != nil {
		_ = s.close() // nobody is left to tell
	}
}

// close waits for the lanes. No post may follow.
func (o *outbox) close() error {
	o.closing.Store(true)
	o.running.Wait()
	if o.spare == nil {
		return nil
	}
	return o.spare.close()
}
