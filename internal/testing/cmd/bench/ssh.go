package main

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"ipoibd/internal/testing/lab"
)

type remoteOptions struct {
	hosts, ssh, underlay, linux, linuxLink, freeCM, restoreCM string
}

func (o *remoteOptions) declare() {
	flag.StringVar(&o.hosts, "hosts", "", "two real hosts in place of guests, such as root@`a,root@b`")
	flag.StringVar(&o.ssh, "ssh", "ssh -o BatchMode=yes", "with -hosts: the `command` that reaches them")
	flag.StringVar(&o.underlay, "underlay", "", "with -hosts: the IP addresses `A,B` of their RDMA ports")
	flag.StringVar(&o.linux, "linux", "", "with -hosts: the addresses `A,B` of their kernel IPoIB, already in connected mode")
	flag.StringVar(&o.linuxLink, "linux-interface", "ib0", "with -hosts: the `name` of that interface")
	flag.StringVar(&o.freeCM, "free-cm", "", "with -hosts: a `command` that unloads ib_cm on the first, for the row to-linux")
	flag.StringVar(&o.restoreCM, "restore-cm", "", "with -hosts: a `command` that undoes -free-cm")
}

func (b *bench) pair(flagName, value string) []string {
	both := strings.Split(value, ",")
	if len(both) != 2 || slices.Contains(both, "") {
		b.t.Fatalf("bench: -%s needs two values with a comma between them, one for each host", flagName)
	}
	return both
}

// reachHosts prepares two real hosts, and leaves out the series that they cannot give.
func (b *bench) reachHosts() {
	o := b.remote
	names, underlay, linux := b.pair("hosts", o.hosts), b.pair("underlay", o.underlay), []string{"", ""}
	for _, s := range infiniBandSetups {
		b.leaveOut("it is for guests, and the other rows take whatever fabric the hosts have", s.name)
	}
	b.leaveOut("it would change the mode of the hosts' own interfaces", "linux-ud", "with-ud")
	if o.linux != "" {
		linux = b.pair("linux", o.linux)
	} else {
		b.leaveOut("there is no -linux", "linux", "linux-again", "with-linux")
	}
	if o.freeCM == "" || o.restoreCM == "" {
		b.leaveOut("it needs -free-cm and -restore-cm", "with-linux")
	}
	var described []string
	for i, h := range []**host{&b.a, &b.b} {
		s := newRemoteShell(b.t, append(strings.Fields(o.ssh), names[i]))
		*h = &host{
			shell: s, underlay: underlay[i], linux: linux[i], linuxLink: o.linuxLink,
			linuxUp: func(lab.IPoIBMode) {}, linuxDown: func() {},
			freeCM: func() func() {
				restore := undo(b.t, func() { s.Run("%s", o.restoreCM) })
				s.Run("%s", o.freeCM)
				return restore
			},
		}
		if o.linux != "" && !strings.HasPrefix(s.ReadFile("/sys/class/net/"+o.linuxLink+"/mode"), "connected") {
			b.t.Fatalf("bench: %s of %s is in datagram mode: make it connected, or leave out -linux", o.linuxLink, names[i])
		}
		described = append(described, strings.Join(strings.Fields(s.Run(`echo Linux $(uname -r), $(nproc) cores, $(ls /sys/class/infiniband)`)), " "))
	}
	b.machines = []string{"two hosts: " + strings.Join(described, "; ")}
}

func (b *bench) leaveOut(why string, setups ...string) {
	b.chosen = slices.DeleteFunc(b.chosen, func(r row) bool {
		gone := slices.Contains(setups, r.subject.setup)
		if gone {
			b.t.Logf("leaving out the row %s: %s", r.key, why)
		}
		return gone
	})
	for i, r := range b.chosen {
		if slices.Contains(setups, r.baseline.setup) {
			b.chosen[i].baseline = series{}
		}
	}
}

// undo returns f, and sees that it runs once even if the benchmark fails or is interrupted first.
func undo(t lab.TB, f func()) func() {
	var once sync.Once
	do := func() { once.Do(f) }
	t.Cleanup(do)
	return do
}

// remoteShell is a shell behind a command such as ssh. It leaves nothing on the host.
type remoteShell struct {
	t         lab.TB
	command   []string
	dir       string
	installed map[string]bool
}

func newRemoteShell(t lab.TB, command []string) *remoteShell {
	s := &remoteShell{t: t, command: command, installed: map[string]bool{}}
	s.dir = strings.TrimSpace(s.Run("mktemp -d /var/tmp/ipoibd-bench.XXXXXX"))
	t.Cleanup(func() { s.Run("rm -r %s", lab.Quote(s.dir)) })
	return s
}

func (s *remoteShell) prepare(line string) *exec.Cmd {
	cmd := exec.Command(s.command[0], append(slices.Clone(s.command[1:]), "sh -c "+lab.Quote(line))...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C must leave it for the clean-ups
	return cmd
}

func (s *remoteShell) Try(format string, args ...any) (string, error) {
	line := fmt.Sprintf(format, args...)
	var problems strings.Builder
	cmd := s.prepare(line)
	cmd.Stderr = &problems
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("`%s` on %s: %w\n%s%s", line, s.command[len(s.command)-1], err, out, problems.String())
	}
	return string(out), err
}

func (s *remoteShell) Run(format string, args ...any) string {
	out, err := s.Try(format, args...)
	s.check(err)
	return out
}

func (s *remoteShell) ReadFile(path string) string { return s.Run("cat %s", lab.Quote(path)) }

func (s *remoteShell) Install(hostPath string) string {
	target := path.Join(s.dir, path.Base(hostPath))
	if !s.installed[hostPath] {
		file, err := os.Open(hostPath)
		s.check(err)
		defer file.Close()
		cmd := s.prepare(fmt.Sprintf("cat >%s && chmod +x %[1]s", target))
		cmd.Stdin, cmd.Stderr = file, os.Stderr
		s.check(cmd.Run())
		s.installed[hostPath] = true
	}
	return target
}

func (s *remoteShell) check(err error) {
	if err != nil {
		s.t.Fatalf("bench: %v", err)
	}
}

type remoteProcess struct {
	shell *remoteShell
	line  string
	pid   int
	ended chan struct{}
	err   error // once ended

	mu     sync.Mutex
	output strings.Builder
}

func (s *remoteShell) start(line string) (process, int) {
	cmd := s.prepare("echo $$; exec " + line + " 2>&1")
	cmd.Stderr = os.Stderr
	pipe, err := cmd.StdoutPipe()
	s.check(err)
	s.check(cmd.Start())
	out := bufio.NewReader(pipe)
	first, err := out.ReadString('\n')
	s.check(err)
	p := &remoteProcess{shell: s, line: line, ended: make(chan struct{})}
	p.pid, err = strconv.Atoi(strings.TrimSpace(first))
	s.check(err)
	go func() {
		_, _ = io.Copy(p, out) // Wait reports what went wrong
		p.err = cmd.Wait()
		close(p.ended)
	}()
	s.t.Cleanup(func() { p.Signal(syscall.SIGKILL) })
	return p, p.pid
}

func (p *remoteProcess) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

func (p *remoteProcess) printed() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

func (p *remoteProcess) Signal(signal syscall.Signal) {
	select {
	case <-p.ended:
	default:
		_, _ = p.shell.Try("kill -%d %d", signal, p.pid) // it may have just ended
	}
}

func (p *remoteProcess) Wait(timeout time.Duration) (string, error) {
	select {
	case <-p.ended:
		if p.err != nil {
			return p.printed(), fmt.Errorf("`%s`: %w\n%s", p.line, p.err, p.printed())
		}
		return p.printed(), nil
	case <-time.After(timeout):
		return p.printed(), fmt.Errorf("`%s` still ran after %v", p.line, timeout)
	}
}

func (p *remoteProcess) AwaitOutput(text string, timeout time.Duration) string {
	lab.Eventually(p.shell.t, timeout, func() error {
		if !strings.Contains(p.printed(), text) {
			return fmt.Errorf("`%s` did not print %q:\n%s", p.line, text, p.printed())
		}
		return nil
	})
	return p.printed()
}
