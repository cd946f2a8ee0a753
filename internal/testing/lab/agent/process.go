package agent

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"
)

// outputLimit bounds what is kept of a process's output: beyond it, the older half goes.
const outputLimit = 8 << 20

// Command is a line for /bin/sh. One that needs no shell is started without.
type Command struct {
	Line    string
	Netns   string
	Timeout time.Duration // for Run
}

// State describes a process.
type State struct {
	ID     ID
	PID    int
	Exited bool
	Code   int    // 128 + N after signal N
	Output string // standard output and error together
}

// Watch waits until a process has exited or printed Text, or for Timeout.
type Watch struct {
	ID      ID
	Text    string
	Timeout time.Duration
}

// Signal is a signal for a process, or for it and its children.
type Signal struct {
	ID     ID
	Signal syscall.Signal
	Group  bool
}

type process struct {
	cmd    *exec.Cmd
	exited chan struct{}

	mu     sync.Mutex
	output []byte
	grew   chan struct{} // closed and replaced by each write
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.output) > outputLimit {
		p.output = bytes.Clone(p.output[outputLimit/2:])
	}
	p.output = append(p.output, b...)
	close(p.grew)
	p.grew = make(chan struct{})
	return len(b), nil
}

func (p *process) state() State {
	s := State{PID: p.cmd.Process.Pid}
	select {
	case <-p.exited:
		s.Exited, s.Code = true, exitCode(p.cmd.ProcessState)
	default:
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s.Output = string(p.output)
	return s
}

func exitCode(state *os.ProcessState) int {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal())
	}
	return state.ExitCode()
}

func arguments(line string) []string {
	if words := strings.Fields(line); len(words) > 0 && !strings.ContainsAny(line, "|&;<>()$`\\\"'*?[#~\n") {
		if _, err := exec.LookPath(words[0]); err == nil {
			return words
		}
	}
	return []string{"/bin/sh", "-c", line}
}

func start(c Command) (*process, error) {
	args := arguments(c.Line)
	p := &process{cmd: exec.Command(args[0], args[1:]...), exited: make(chan struct{}), grew: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = p, p
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	p.cmd.WaitDelay = time.Second // a child left in the background may hold the pipe
	if err := inNetns(c.Netns, p.cmd.Start); err != nil {
		return nil, err
	}
	go func() {
		_ = p.cmd.Wait() // the outcome is in ProcessState
		close(p.exited)
	}()
	return p, nil
}

// Run runs a command to its end. At the timeout it kills it, and reports it as not exited.
func (*Agent) Run(c Command, s *State) error {
	p, err := start(c)
	if err != nil {
		return err
	}
	closedWithin(p.exited, c.Timeout)
	if *s = p.state(); !s.Exited {
		_ = syscall.Kill(-s.PID, syscall.SIGKILL) // it may have just ended
	}
	return nil
}

// Start starts a command in the background.
func (a *Agent) Start(c Command, s *State) error {
	p, err := start(c)
	if err != nil {
		return err
	}
	*s = State{ID: a.processes.add(p), PID: p.cmd.Process.Pid}
	return nil
}

// Watch returns a process's state once w is met.
func (a *Agent) Watch(w Watch, s *State) error {
	p, err := a.processes.get(w.ID)
	if err != nil {
		return err
	}
	timeout := time.After(w.Timeout)
	for {
		p.mu.Lock()
		grew, found := p.grew, w.Text != "" && bytes.Contains(p.output, []byte(w.Text))
		p.mu.Unlock()
		if !found {
			select {
			case <-grew:
				continue
			case <-p.exited:
			case <-timeout:
			}
		}
		*s = p.state()
		return nil
	}
}

// Signal signals a process, unless it has exited.
func (a *Agent) Signal(s Signal, _ *None) error {
	p, err := a.processes.get(s.ID)
	if err != nil || closedWithin(p.exited, 0) {
		return err
	}
	pid := p.cmd.Process.Pid
	if s.Group {
		pid = -pid
	}
	_ = syscall.Kill(pid, s.Signal) // it may have just ended
	return nil
}
