package logging

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	// burst records of one kind pass; the rest are counted until a window goes by without any.
	burst = 5
	// A window doubles while its kind keeps coming, so a long outage stays short in the log.
	firstWindow   = 10 * time.Second
	longestWindow = 10 * time.Minute
	maxKinds      = 256
)

type kind struct {
	level   slog.Level
	message string
}

// overflow stands for every kind beyond maxKinds.
var overflow = kind{slog.LevelError, "other messages"}

type window struct {
	length             time.Duration
	passed, suppressed int
	timer              *time.Timer
}

type limiter struct {
	out     slog.Handler
	mu      sync.Mutex
	windows map[kind]*window
}

func newLimiter(out slog.Handler) *limiter { return &limiter{out: out, windows: map[kind]*window{}} }

func (l *limiter) admit(k kind) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.windows[k] == nil && len(l.windows) >= maxKinds {
		k = overflow
	}
	w := l.windows[k]
	if w == nil {
		w = &window{length: firstWindow}
		w.timer = time.AfterFunc(w.length, func() { l.expire(k, w) })
		l.windows[k] = w
	}
	if w.passed == burst {
		w.suppressed++
		return false
	}
	w.passed++
	return true
}

func (l *limiter) expire(k kind, w *window) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.windows[k] != w: // flushed meanwhile
	case w.suppressed == 0:
		delete(l.windows, k)
	default:
		l.report(k, w.suppressed)
		w.passed, w.suppressed = burst-1, 0 // one sample in each further window
		w.length = min(2*w.length, longestWindow)
		w.timer.Reset(w.length)
	}
}

func (l *limiter) flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for k, w := range l.windows {
		w.timer.Stop()
		if w.suppressed > 0 {
			l.report(k, w.suppressed)
		}
	}
	clear(l.windows)
}

func (l *limiter) report(k kind, suppressed int) {
	r := slog.NewRecord(time.Now(), k.level, "similar messages suppressed", 0)
	r.AddAttrs(slog.String("like", k.message), slog.Int("count", suppressed))
	_ = l.out.Handle(context.Background(), r) // there is nowhere else to say that the log failed
}
