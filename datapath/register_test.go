package datapath

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/fake"
)

type registeringQueue struct {
	fake.Queue
	refusal error
	memory  []byte
}

func (q *registeringQueue) Register(memory []byte) (func() error, error) {
	if q.refusal != nil {
		return nil, q.refusal
	}
	q.memory = memory
	return func() error { q.memory = nil; return nil }, nil
}

func TestQueuesRegisterAllTheirMemoryOrNone(t *testing.T) {
	for name, c := range map[string]struct {
		budget  Budget
		refusal error
		remedy  string
	}{
		"with room":             {},
		"with smaller pools":    {budget: Budget{Memory: 60 * mib}},
		"forbidden":             {refusal: unix.EPERM, remedy: "seccomp"},
		"an old kernel":         {refusal: unix.EOPNOTSUPP, remedy: "6.4"},
		"others' memory counts": {refusal: unix.ENOMEM, remedy: "locked-memory limit"},
		"a small budget":        {budget: Budget{Memory: 16 * mib}, remedy: "--memory"},
		"a low lock limit":      {budget: Budget{LockLimit: 16 * mib}, remedy: "locked-memory limit"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, fake.New(1))
			adapter := r.fabric.AddAdapter(fake.AdapterConfig{Personality: fake.Hardware})
			device := adapter.Open()
			queues := []*registeringQueue{{}, {refusal: c.refusal}}
			c.budget.MaxConnections = 8
			cfg := Config{
				Device: device, Binding: adapter.Binding(), Queues: []Queue{queues[0], queues[1]},
				Budget: c.budget, Register: true, Stats: &stats.Set{}, Wake: func() {},
			}
			p, err := New(cfg)
			r.must(err)
			want := c.remedy == ""
			for i, q := range queues {
				if p.Registered() != want || want != (q.memory != nil) {
					t.Fatalf("Registered is %t, and queue %d has %d bytes", p.Registered(), i, len(q.memory))
				}
				first, last := p.arena.slot(p.plan.firstSendSlot(i)), p.arena.slot(p.plan.firstSendSlot(i+1)-1)
				if want && (&q.memory[0] != &first[0] || &q.memory[len(q.memory)-1] != &last[slotSize-1]) {
					t.Errorf("queue %d has other memory than its worker's", i)
				}
			}
			r.must(p.Close())

			cfg.MustRegister = true
			if p, err = New(cfg); want {
				r.must(err)
				r.must(p.Close())
			} else if err == nil || !strings.Contains(err.Error(), c.remedy) {
				t.Errorf("forced: %v, want a word of %s", err, c.remedy)
			}
			if queues[0].memory != nil || queues[1].memory != nil {
				t.Error("a queue keeps memory that is gone")
			}
			r.must(device.Close())
		})
	}
}
