package roce

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/verbs"
)

var (
	now     = time.Unix(1000, 0)
	errFull = errors.New("full")
)

func gid(s string) verbs.GID { return verbs.GIDFromAddr(netip.MustParseAddr(s)) }

// joinCounts is a Membership with room for two groups.
type joinCounts map[verbs.GID]int

func (j joinCounts) Join(g verbs.GID) error {
	if len(j) == 2 {
		return errFull
	}
	j[g]++
	return nil
}

func (j joinCounts) Leave(g verbs.GID) error {
	if j[g]--; j[g] == 0 {
		delete(j, g)
	}
	return nil
}

func newTestRoCE(source string) (subnet.Service, joinCounts) {
	ip := joinCounts{}
	b := hca.Binding{Port: 1, Attr: verbs.PortAttr{MTU: verbs.MTU1024}, GID: verbs.GIDEntry{GID: gid(source), Index: 3}}
	return New(b, 0xb1b, 0x68, 2, ip), ip
}

func onlyAnswer(t *testing.T, s subnet.Service) subnet.Event {
	t.Helper()
	due := s.Deadline()
	e, ok := s.Poll(now)
	if _, more := s.Poll(now); !ok || more || !due.Equal(now) || !s.Deadline().IsZero() {
		t.Fatalf("want one answer, due now: got %v, more %v, due %v", ok, more, due)
	}
	return e
}

func TestRoCEPath(t *testing.T) {
	s, _ := newTestRoCE("fe80::1")
	s.FindPath(now, gid("fe80::2"))
	want := subnet.Event{Type: subnet.PathAnswered, GID: gid("fe80::2"), Path: subnet.Path{
		Vector: verbs.AddressVector{Port: 1, SL: 2, Global: true, DGID: gid("fe80::2"), GIDIndex: 3, HopLimit: 64, TrafficClass: 0x68},
		MTU:    verbs.MTU1024, PacketLifetime: 16,
	}}
	if got := onlyAnswer(t, s); got != want {
		t.Errorf("got %+v", got)
	}
	for _, bad := range []string{"192.0.2.1", "ff12::1", "::"} {
		if s.FindPath(now, gid(bad)); onlyAnswer(t, s).Err == nil {
			t.Errorf("found a path to %s", bad)
		}
	}
}

func TestRoCEJoinsAtTheIPLayerOnlyToReceive(t *testing.T) {
	s, ip := newTestRoCE("fe80::1")
	group := gid("ff12:401b:ffff::1")
	for i, step := range []struct {
		sendOnly bool
		joins    int
	}{{true, 0}, {false, 1}, {false, 1}, {true, 1}} {
		s.Join(now, group, step.sendOnly)
		if e := onlyAnswer(t, s); e.Err != nil || e.QKey != 0xb1b || e.Path.Vector.DGID != group || ip[group] != step.joins {
			t.Errorf("step %d: %+v, %d joins", i, e, ip[group])
		}
	}
	s.Join(now, group, false)
	s.Leave(now, group)
	if _, ok := s.Poll(now); ok || len(ip) != 0 {
		t.Errorf("after Leave: answer %v, joined %v", ok, ip)
	}
}

func TestRoCEJoinFailures(t *testing.T) {
	s, ip := newTestRoCE("fe80::1")
	for i, want := range []error{nil, nil, errFull} {
		if s.Join(now, verbs.GID{0xff, 0x12, 15: byte(i)}, false); !errors.Is(onlyAnswer(t, s).Err, want) {
			t.Errorf("join %d: want %v", i, want)
		}
	}
	if s.Reset(verbs.PortAttr{}); len(ip) != 0 {
		t.Errorf("after Reset: %v", ip)
	}

	s, _ = newTestRoCE("192.0.2.1")
	if s.Join(now, gid("ff12::1"), false); onlyAnswer(t, s).Err == nil {
		t.Error("joined an IPv6 group from an IPv4 GID")
	}
}
