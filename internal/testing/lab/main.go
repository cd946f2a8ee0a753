package lab

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
)

// Main lets a command use the lab as a test would. It runs f, then the clean-ups, and exits.
func Main(f func(TB)) {
	t := new(command)
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	select {
	case <-inGoroutine(func() { f(t) }):
	case <-interrupted.Done():
		t.interrupted.Store(true)
	}
	stop()
	for cleanup := t.pop(); cleanup != nil; cleanup = t.pop() {
		<-inGoroutine(cleanup)
	}
	if t.Failed() || t.interrupted.Load() {
		os.Exit(1)
	}
	os.Exit(0)
}

// inGoroutine gives f a goroutine for Fatalf to end.
func inGoroutine(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer func() {
			if p := recover(); p != nil {
				panic(p) // before done lets Main exit with success
			}
			close(done)
		}()
		f()
	}()
	return done
}

type command struct {
	failed, interrupted atomic.Bool

	mu       sync.Mutex
	cleanups []func()
}

func (*command) Helper()        {}
func (c *command) Failed() bool { return c.failed.Load() }

func (c *command) Cleanup(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanups = append(c.cleanups, f)
}

func (c *command) pop() (f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.cleanups) - 1; last >= 0 {
		f, c.cleanups = c.cleanups[last], c.cleanups[:last]
	}
	return f
}

func (*command) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (c *command) Errorf(format string, args ...any) {
	if !c.interrupted.Load() { // else the failure is only the guests going away
		c.failed.Store(true)
		c.Logf(format, args...)
	}
}

func (c *command) Fatalf(format string, args ...any) {
	c.Errorf(format, args...)
	runtime.Goexit()
}
