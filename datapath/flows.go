package datapath

import (
	"time"

	"ipoibd/internal/packet"
)

const (
	// A flow takes any free queue of the set that its hash names, so few ever share one.
	flowSets, flowsPerSet = 32, 8
	// quantum is a flow's bytes in each round. A full packet's worth keeps the pieces of one
	// together, for their receiver to join.
	quantum = 64 << 10
)

// flowQueue is the messages of one flow that wait for their turn.
type flowQueue struct {
	flow     packet.Flow
	guests   uint64 // a bit for each other flow that it holds too, as their set was full
	listed   bool
	messages messageList
	bytes    int
	floor    int // the bytes that CoDel leaves alone
	credit   int // what it may still send in this round
	codel    codel
	next     *flowQueue
}

type flowList struct{ head, tail *flowQueue }

func (l *flowList) push(f *flowQueue) {
	if l.head == nil {
		l.head = f
	} else {
		l.tail.next = f
	}
	l.tail, f.next, f.listed = f, nil, true
}

func (l *flowList) pop() *flowQueue {
	f := l.head
	l.head, f.listed = f.next, false
	return f
}

// flowQueues orders what waits for one send queue: flows that had nothing waiting go first, and
// the others take equal turns (RFC 8290).
type flowQueues struct {
	sets         *[flowSets][flowsPerSet]flowQueue // made when something first has to wait
	sparse, bulk flowList
	messages     int
}

// queueOf returns the queue that holds whatever a flow has waiting.
func (s *flowQueues) queueOf(flow packet.Flow) *flowQueue {
	if s.sets == nil {
		s.sets = new([flowSets][flowsPerSet]flowQueue)
	}
	set := &s.sets[flow%flowSets]
	var free *flowQueue
	for i := range set {
		if f := &set[i]; f.flow == flow {
			return f
		} else if free == nil && !f.listed {
			free = f
		}
	}
	// A guest of the first queue stays until that is empty, or it might overtake its own packets.
	if first, bit := &set[0], uint64(1)<<(flow/flowSets%64); free == nil || first.guests&bit != 0 {
		first.guests |= bit
		return first
	}
	*free = flowQueue{flow: flow}
	return free
}

// push adds a message that was made from a packet of so many bytes.
func (s *flowQueues) push(flow packet.Flow, m *message, whole int) {
	f := s.queueOf(flow)
	f.messages.push(m)
	f.bytes += m.bytes
	f.floor = max(f.floor, codelFloor*whole)
	s.messages++
	if !f.listed {
		f.credit = quantum
		s.sparse.push(f)
	}
}

// next returns the flow whose turn it is, or nil if nothing waits.
func (s *flowQueues) next() (f *flowQueue, sparse bool) {
	for {
		list := &s.sparse
		if list.head == nil {
			list = &s.bulk
		}
		switch f = list.head; {
		case f == nil:
			return nil, false
		case f.credit <= 0:
			f.credit += quantum
			s.bulk.push(list.pop())
		case f.messages.head != nil:
			return f, list == &s.sparse
		case list == &s.sparse:
			s.bulk.push(list.pop()) // for one round, or it could stay first for ever
		default:
			list.pop()
		}
	}
}

// pop removes a flow's oldest message.
func (s *flowQueues) pop(f *flowQueue) *message {
	m := f.messages.pop()
	f.bytes -= m.bytes
	s.messages--
	if f.messages.head == nil {
		f.guests, f.floor = 0, 0
	}
	return m
}

// serve pops a message to be sent, and judges how long it has waited.
func (s *flowQueues) serve(f *flowQueue, now time.Time) (*message, verdict) {
	m := s.pop(f)
	var wait time.Duration
	if f.bytes > f.floor {
		wait = now.Sub(m.since)
	}
	if wait >= longestWait {
		return m, overdue
	}
	f.credit -= m.cost()
	if f.codel.signals(now, wait >= codelTarget) {
		return m, congested
	}
	return m, passes
}

// longest returns the flow with the most bytes waiting, or nil if there are none.
func (s *flowQueues) longest() (longest *flowQueue) {
	most := 0
	for _, f := range [...]*flowQueue{s.sparse.head, s.bulk.head} {
		for ; f != nil; f = f.next {
			if f.bytes > most {
				longest, most = f, f.bytes
			}
		}
	}
	return longest
}
