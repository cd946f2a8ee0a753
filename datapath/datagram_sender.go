package datapath

import "time"

// A datagram's completion does not depend on any peer, so when their queue runs short a
// worker may stop reading, and look again after datagramRetryPeriod. Past datagramPatience
// the port is stuck, and connections must not suffer for it.
const datagramRetryPeriod, datagramPatience = 500 * time.Microsecond, 50 * time.Millisecond

// datagramSender is one sender's use of the UD queue pair, which all senders share under its lock.
type datagramSender struct {
	*half
	ud          *datagrams
	unflushed   bool      // this turn queued datagrams
	short       bool      // and found their queue short
	pausedSince time.Time // reading waits for room
}

// lock and unlock enclose the pieces of one packet.
func (s *datagramSender) lock() { s.ud.mu.Lock() }

func (s *datagramSender) unlock() {
	s.unflushed, s.short = true, s.ud.short()
	s.ud.mu.Unlock()
}

// add queues one datagram, under the lock.
func (s *datagramSender) add(to hop, bytes []byte) bool {
	if !s.ud.queue(to.datagram, etherTypeOf(bytes), bytes) {
		return false
	}
	s.tally.carried(byDatagram, to.peer, 1, len(bytes), 1)
	return true
}

// flush posts what this turn has queued.
func (s *datagramSender) flush() {
	if !s.unflushed {
		return
	}
	s.ud.mu.Lock()
	defer s.ud.mu.Unlock()
	s.ud.post()
	s.unflushed = false
}

// backlogged reports whether reading should pause for the datagram queue.
func (s *datagramSender) backlogged() bool {
	if !s.short {
		return false
	}
	d := s.ud
	d.mu.Lock()
	defer d.mu.Unlock()
	if s.pausedSince.IsZero() {
		s.pausedSince = s.now
	}
	switch {
	case !d.short():
		d.stuck = false
	case s.now.Sub(s.pausedSince) >= datagramPatience:
		d.stuck = true
	case !d.stuck:
		return true
	}
	s.short, s.pausedSince = false, time.Time{}
	return false
}
