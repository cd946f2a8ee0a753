package node

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/fake"
	"ipoibd/verbs"
)

func TestFabricEventsThatEndAnOpening(t *testing.T) {
	for cause, c := range map[string]struct{ change, mend func(*fake.Adapter) }{
		"is down":       {func(a *fake.Adapter) { a.SetPort(false) }, func(a *fake.Adapter) { a.SetPort(true) }},
		"LID":           {change: (*fake.Adapter).ChangeLID},
		"P_Key":         {func(a *fake.Adapter) { a.SetPKeys(0x8001, 0xffff) }, func(a *fake.Adapter) { a.SetPKeys(0xffff) }},
		"GID":           {change: func(a *fake.Adapter) { a.SetAddr(netip.MustParseAddr("fe80::99")) }},
		"being removed": {change: (*fake.Adapter).Fatal},
	} {
		t.Run(cause, func(t *testing.T) {
			r := newRig(t)
			a, b := r.infiniBand(), r.infiniBand()
			r.wantTraffic(a, b)
			c.change(a.adapter)
			if _, a.err = a.Step(r.fabric.Now()); a.err == nil || !strings.Contains(a.err.Error(), cause) {
				t.Fatalf("Step says %v", a.err)
			}
			a.close()
			if c.mend != nil {
				c.mend(a.adapter)
			}
			a.open(a.cfg)
			r.run(7 * time.Second) // and 3 s more for the packets
			r.wantTraffic(b, a)
		})
	}
}

func TestFabricEventsThatChangeNothing(t *testing.T) {
	r := newRig(t)
	a, b := r.infiniBand(), r.infiniBand()
	r.wantTraffic(a, b)
	a.adapter.SetPKeys(0xffff, 0x8001)
	a.adapter.SetAddr(a.Binding.GID.GID.Addr())
	r.wantTraffic(a, b)
	if a.closes() != 0 {
		t.Errorf("%d connections closed", a.closes())
	}
}

func TestJoinsAreRedoneWhenTheSubnetForgetsThem(t *testing.T) {
	for name, change := range map[string]func(*rig, *member){
		"a new subnet manager": func(r *rig, _ *member) { r.fabric.ChangeSM() },
		"a short flap":         func(_ *rig, m *member) { m.adapter.SetPort(false); m.adapter.SetPort(true) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a, b := r.infiniBand(), r.infiniBand()
			a.listenTo(groupAddr)
			r.wantTraffic(a, b)
			handles := a.device.Census().AHs
			change(r, a)
			r.run(time.Second)
			if n, now := a.Stats.Events[stats.EventSubnetChanged].Load(), a.device.Census().AHs; n != 1 || now != handles {
				t.Errorf("%d changes were counted, and %d address handles became %d", n, handles, now)
			}
			if !b.reaches(a, groupAddr, 100) {
				t.Error("multicast does not arrive")
			}
			r.wantTraffic(a, b)
			r.wantTraffic(r.infiniBand(), a)
			if a.closes() != 0 {
				t.Errorf("%d connections closed", a.closes())
			}
		})
	}
}

func TestAPortIsCheckedWithoutAnEvent(t *testing.T) {
	r := newRig(t)
	a := r.infiniBand()
	a.adapter.SetPort(false)
	if _, ok, _ := a.device.NextEvent(); !ok {
		t.Fatal("there is no event to withhold")
	}
	if r.run(portCheckPeriod + time.Second); a.err == nil {
		t.Error("the port is down unnoticed")
	}
}

func TestANewSubnetManagerIsNoticedWithoutAnEvent(t *testing.T) {
	r := newRig(t)
	a := r.infiniBand()
	r.run(time.Second)
	r.fabric.ChangeSM()
	for more := true; more; {
		_, more, _ = a.device.NextEvent()
	}
	r.run(3 * portCheckPeriod)
	if n := a.Stats.Events[stats.EventSubnetChanged].Load(); n != 1 {
		t.Errorf("%d changes were counted", n)
	}
}

func TestConnectionsOutlastANewManagerThatGivesNoPaths(t *testing.T) {
	r := newRig(t)
	a, b := r.infiniBand(), r.infiniBand()
	r.wantTraffic(a, b)
	a.sa.noPaths = true
	r.fabric.ChangeSM()
	r.run(time.Second)
	if r.wantTraffic(a, b); a.closes() != 0 {
		t.Errorf("%d connections closed", a.closes())
	}
}

func TestNewLeavesNothingBehind(t *testing.T) {
	r := newRig(t)
	a := r.roce(withPeers(2))
	before, parts, taken := a.device.Census(), a.Parts, errors.New("the port is taken")
	parts.Signaller = func(verbs.QPN) (signalling.Signaller, error) { return nil, taken }
	if _, err := New(r.fabric.Now(), a.cfg, parts); !errors.Is(err, taken) || a.device.Census() != before {
		t.Errorf("%v, leaving %+v", err, a.device.Census())
	}
}

func TestShutdownIsBounded(t *testing.T) {
	for _, answered := range []bool{true, false} {
		r := newRig(t)
		a, b := r.roce(withPeers(2)), r.roce(withPeers(1))
		r.wantTraffic(a, b)
		b.adapter.SetCable(answered)
		p := a.send(b.addr, 100)
		a.step()
		a.Shutdown(r.fabric.Now())
		r.run(1500 * time.Millisecond)
		if !a.Done() || a.device.Census().RCQPs != 0 || b.got(p) != answered {
			t.Errorf("with answers %t: done %t, %+v", answered, a.Done(), a.device.Census())
		}
	}
}

func TestWhoTalksToWhomAndHow(t *testing.T) {
	for _, c := range []struct {
		ours, theirs config.CM
		transport    string
		mtu          int
	}{
		{config.RDMACM, config.RDMACM, "rc", 65520},
		{config.Native, config.Native, "rc", 65520},
		{config.RDMACM, config.Native, "ud", 4092},
		{config.Native, config.RDMACM, "ud", 4092},
	} {
		r := newRig(t)
		a, b := r.roce(discovering(c.ours)), r.roce(discovering(c.theirs))
		if !a.reaches(b, b.addr, c.mtu) {
			t.Fatalf("%+v: the first packet is lost", c)
		}
		link, problems := a.status()
		if p := link.Peers[0]; problems != "" || len(link.Peers) != 1 || p.State != status.PeerUp ||
			p.Transport != c.transport || p.MTU != c.mtu || p.Sent.Packets != 1 {
			t.Errorf("%+v: %+v %s", c, link.Peers, problems)
		}
		if echo, err := a.ping(b.addr.String(), 100); err != nil || echo.Via != c.transport {
			t.Errorf("%+v: ping says %+v, %v", c, echo, err)
		}
	}
}

func TestADeadPeerShowsAsDownWithoutTraffic(t *testing.T) {
	for name, cfg := range map[string]config.Config{"configured": withPeers(1, 2), "learned": discovering(config.RDMACM)} {
		for _, weSent := range []bool{true, false} {
			r := newRig(t)
			a, b := r.roce(cfg), r.roce(cfg)
			if weSent && !a.reaches(b, b.addr, 100) || !weSent && !b.reaches(a, a.addr, 100) {
				t.Fatal("no traffic")
			}
			want := func(state status.PeerState) {
				t.Helper()
				link, _ := a.status()
				if p := link.Peers[len(link.Peers)-1]; p.State != state {
					t.Errorf("%s, we sent %t: it is not %s: %+v", name, weSent, state, p)
				}
			}
			r.run(time.Minute)
			want(status.PeerUp)
			b.adapter.SetCable(false)
			r.run(20 * time.Second)
			want(status.PeerDown)
			b.adapter.SetCable(true)
			r.run(2 * time.Second)
			r.wantTraffic(a, b)
			want(status.PeerUp)
		}
	}
}

func TestAnSRQSurvivesMoreCutsThanItHasBuffers(t *testing.T) {
	r := newRig(t)
	small := withPeers(2, 3)
	small.ReceiveBuffers = 4
	a, cut, bystander := r.roce(small), r.roce(withPeers(1)), r.roce(withPeers(1))
	r.wantTraffic(a, bystander)
	for range 3 * small.ReceiveBuffers {
		cut.adapter.CutMidMessage()
		cut.send(a.addr, 60000)
		r.run(3 * time.Second)
		cut.adapter.SetCable(true)
		r.run(3 * time.Second)
	}
	r.wantTraffic(cut, a)
	r.wantTraffic(a, bystander)
	r.run(20 * time.Second)
	events := &a.Stats.Events
	if posted := a.device.Census().SRQPosted; posted != 4 || events[stats.EventBufferRecovered].Load()+events[stats.EventSRQRebuilt].Load() == 0 {
		t.Errorf("the SRQ has %d buffers, or never lost one", posted)
	}
}
