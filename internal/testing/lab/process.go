package lab

import (
	"fmt"
	"strings"
	"syscall"
	"time"

	"ipoibd/internal/testing/lab/agent"
)

// CommandTimeout is how long Run and Try let a command take.
const CommandTimeout = time.Minute

// ExitError is a command's failure.
type ExitError struct {
	Command string
	Code    int // 128 + N after signal N
	Output  string
}

func (e *ExitError) Error() string {
	return fmt.Sprintf("`%s` ended with status %d:\n%s", e.Command, e.Code, tail(e.Output, 60))
}

// Run runs a line of /bin/sh as root and returns its standard output and error together.
// The test fails if the command does.
func (g *Guest) Run(format string, args ...any) string {
	g.t.Helper()
	out, err := g.Try(format, args...)
	g.must(err)
	return out
}

// Try is Run with the failure returned: an *ExitError if the command ran to its end.
// Any goroutine may call it.
func (g *Guest) Try(format string, args ...any) (string, error) {
	return g.TryFor(CommandTimeout, format, args...)
}

// TryFor is Try with another timeout, at which the command is killed.
func (g *Guest) TryFor(timeout time.Duration, format string, args ...any) (string, error) {
	c := agent.Command{Line: fmt.Sprintf(format, args...), Netns: g.netns, Timeout: timeout}
	var s agent.State
	if err := g.vm.Load().call("Run", c, &s, timeout); err != nil {
		return "", fmt.Errorf("`%s`: %w", c.Line, err)
	}
	return s.Output, outcome(c.Line, s, timeout)
}

func outcome(line string, s agent.State, waited time.Duration) error {
	switch {
	case !s.Exited:
		return fmt.Errorf("`%s` still ran after %v:\n%s", line, waited, tail(s.Output, 60))
	case s.Code != 0:
		return &ExitError{Command: line, Code: s.Code, Output: s.Output}
	}
	return nil
}

// Process is a command in the background of a guest. It is killed when its test ends,
// and if that failed, its output is logged.
type Process struct {
	PID int

	guest *Guest
	vm    *vm
	id    agent.ID
	line  string
	muted bool
}

// Start starts a line of /bin/sh in the background. If the line is a list or a pipeline,
// the process is the shell.
func (g *Guest) Start(format string, args ...any) *Process {
	g.t.Helper()
	p := &Process{guest: g, vm: g.vm.Load(), line: fmt.Sprintf(format, args...)}
	var s agent.State
	g.must(p.vm.call("Start", agent.Command{Line: p.line, Netns: g.netns}, &s, 0))
	p.PID, p.id = s.PID, s.ID
	g.t.Cleanup(p.cleanUp)
	return p
}

func (p *Process) cleanUp() {
	// Errors mean that the guest is off, which has ended the process too.
	if p.vm.call("Signal", agent.Signal{ID: p.id, Signal: syscall.SIGKILL, Group: true}, new(agent.None), 0) != nil {
		return
	}
	if s, err := p.watch("", 10*time.Second); err == nil && p.guest.t.Failed() && !p.muted && s.Output != "" {
		p.guest.t.Logf("%v: output of `%.200s`:\n%s", p.guest, p.line, tail(s.Output, 60))
	}
}

func (p *Process) watch(text string, timeout time.Duration) (agent.State, error) {
	var s agent.State
	if err := p.vm.call("Watch", agent.Watch{ID: p.id, Text: text, Timeout: timeout}, &s, timeout); err != nil {
		return agent.State{}, fmt.Errorf("`%s`: %w", p.line, err)
	}
	return s, nil
}

func (p *Process) state(text string, timeout time.Duration) agent.State {
	p.guest.t.Helper()
	s, err := p.watch(text, timeout)
	p.guest.must(err)
	return s
}

// Mute keeps the output out of a failed test's log.
func (p *Process) Mute() { p.muted = true }

// Signal signals the process, unless it has ended.
func (p *Process) Signal(signal syscall.Signal) {
	p.guest.t.Helper()
	p.guest.must(p.vm.call("Signal", agent.Signal{ID: p.id, Signal: signal}, new(agent.None), 0))
}

// Wait waits for the process to end, and returns what Try would have. It leaves it running at the timeout.
func (p *Process) Wait(timeout time.Duration) (string, error) {
	s, err := p.watch("", timeout)
	if err != nil {
		return "", err
	}
	return s.Output, outcome(p.line, s, timeout)
}

// Kill ends the process with SIGKILL and waits until it has gone.
func (p *Process) Kill() {
	p.guest.t.Helper()
	p.Signal(syscall.SIGKILL)
	if s := p.state("", CommandTimeout); !s.Exited {
		p.guest.must(outcome(p.line, s, CommandTimeout))
	}
}

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	p.guest.t.Helper()
	return !p.state("", 0).Exited
}

// Output returns what the process has printed so far.
func (p *Process) Output() string {
	p.guest.t.Helper()
	return p.state("", 0).Output
}

// AwaitOutput waits until the process has printed text, and returns all it has printed.
func (p *Process) AwaitOutput(text string, timeout time.Duration) string {
	p.guest.t.Helper()
	s := p.state(text, timeout)
	if !strings.Contains(s.Output, text) {
		p.guest.t.Fatalf("%v: `%s` did not print %q within %v (ended: %t)", p.guest, p.line, text, timeout, s.Exited)
	}
	return s.Output
}

// Quote makes one word of text for /bin/sh.
func Quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
