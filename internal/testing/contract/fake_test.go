package contract

import (
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/testing/fake"
	"ipoibd/verbs"
)

func TestFake(t *testing.T) {
	for _, p := range fake.Personalities() {
		srq := !p.NoSRQ && !p.SRQFails
		t.Run(p.Name+" in virtual time", func(t *testing.T) {
			runSuite(t, srq, func(t *testing.T) *rig {
				t.Helper()
				return openFake(t, fake.New(1), fake.AdapterConfig{Personality: p, InfiniBand: p.Strict}, true)
			})
		})
		t.Run(p.Name+" immediate", func(t *testing.T) {
			runSuite(t, srq, func(t *testing.T) *rig {
				t.Helper()
				return openFake(t, fake.NewImmediate(), fake.AdapterConfig{Personality: p, Addr: netip.MustParseAddr("192.0.2.1")}, false)
			})
		})
	}
}

func openFake(t *testing.T, f *fake.Fabric, cfg fake.AdapterConfig, timed bool) *rig {
	t.Helper()
	adapter := f.AddAdapter(cfg)
	r := &rig{
		T: t, dev: adapter.Open(), binding: adapter.Binding(), is: cfg.Personality, timed: timed,
		pass: func(d time.Duration) { f.Advance(d) },
		cut: func(*verbs.QPAttr) func() {
			adapter.CutMidMessage()
			return func() { adapter.SetCable(true) }
		},
	}
	t.Cleanup(func() {
		r.must(r.dev.Close())
		if err := f.Err(); err != nil != (r.misused && timed) {
			t.Errorf("violations: %v", err)
		}
	})
	return r
}
