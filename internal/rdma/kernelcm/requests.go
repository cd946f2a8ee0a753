//go:build cgo

package kernelcm

import (
	"errors"
	"net/netip"
	"syscall"
	"time"

	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/rdmacm"
	"ipoibd/verbs"
)

const (
	// abandonPause is how long an abandoned request waits to be offered again.
	abandonPause = 250 * time.Millisecond
	// abandonLife outlasts the resends of a dialler's kernel, so that the final REJ finds nobody.
	abandonLife = 2 * time.Minute
	// maxAbandoned is how many abandoned requests stop new ones from being read.
	maxAbandoned = 128
)

func (s *Signaller) listenOn(addr netip.AddrPort) error {
	id, err := s.requests.NewID()
	if err != nil {
		return err
	}
	if s.byGID {
		if err = errors.Join(s.configure(id), id.BindIB(s.ownAddr(addr.Port()))); err != nil {
			return err
		}
		return id.Listen(s.options.Backlog)
	}
	dualStack := addr.Addr() == netip.IPv6Unspecified()
	if err := errors.Join(s.configure(id), id.SetReuseAddr(true), id.SetAFOnly(!dualStack)); err != nil {
		return err
	}
	err = id.Bind(addr)
	if dualStack && errors.Is(err, syscall.EAFNOSUPPORT) { // a kernel without IPv6
		err = id.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()))
	}
	if err == nil {
		err = id.Listen(s.options.Backlog)
	}
	// The kernel reports a clash in which either side listens on any address as a missing address.
	if errors.Is(err, syscall.EADDRNOTAVAIL) && s.canBind(addr.Addr()) {
		return syscall.EADDRINUSE
	}
	return err
}

func (s *Signaller) canBind(addr netip.Addr) bool {
	id, err := s.requests.NewID()
	if err != nil {
		return false
	}
	return errors.Join(id.Bind(netip.AddrPortFrom(addr, 0)), id.Close()) == nil
}

// Abandon holds a request back and offers it again, under a new ID, after a pause.
// Destroying it would send a REJ.
func (s *Signaller) Abandon(id signalling.ID) {
	c := s.byID[id]
	if c == nil || c.phase != requested {
		s.Release(id)
		return
	}
	s.untrack(c)
	c.offerAt = s.now.Add(abandonPause)
	s.abandoned = append(s.abandoned, c)
}

// Deadline is when an abandoned request is next due, if requests are being admitted.
func (s *Signaller) Deadline() time.Time {
	if !s.admit || len(s.abandoned) == 0 {
		return time.Time{}
	}
	return s.abandoned[0].offerAt
}

func (s *Signaller) nextRequest() (signalling.Event, bool) {
	for len(s.abandoned) > 0 && !s.abandoned[0].offerAt.After(s.now) {
		c := s.abandoned[0]
		s.abandoned = s.abandoned[1:]
		if s.offer(c) {
			return c.request, true
		}
	}
	for len(s.abandoned) < maxAbandoned {
		raw, ok := s.read(s.requests)
		if !ok {
			break
		}
		if raw.Type != rdmacm.ConnectRequest {
			continue
		}
		s.received(stats.REQ)
		if s.elsewhere(raw.ID) != nil || s.outsidePartition(raw.ID) || raw.ID.Migrate(s.events) != nil || s.configure(raw.ID) != nil {
			s.sent(stats.REJ)
			_ = raw.ID.Close() // whatever the kernel keeps goes with the channel
			continue
		}
		c := &connection{cm: raw.ID, phase: requested, received: s.now, request: signalling.Event{
			Type:        signalling.Requested,
			From:        verbs.GIDFromAddr(raw.ID.Peer()),
			SRQ:         raw.SRQ,
			PrivateData: raw.PrivateData,
		}}
		if s.byGID {
			c.request.From, c.request.PrivateData = raw.ID.PeerGID(), raw.PrivateData[min(ipHeaderLen, len(raw.PrivateData)):]
		}
		if s.offer(c) {
			return c.request, true
		}
	}
	return signalling.Event{}, false
}

// offer tracks a request whose dialler is still waiting, and destroys any other. No event
// says that a dialler gave up, but the kernel then has no attributes for the queue pair.
func (s *Signaller) offer(c *connection) bool {
	if _, err := c.cm.QPAttr(verbs.StateRTR); err != nil || s.now.Sub(c.received) > abandonLife {
		_ = c.cm.Close() // whatever the kernel keeps goes with the channel
		return false
	}
	s.track(c)
	c.request.ID = c.id
	return true
}
