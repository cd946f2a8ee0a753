package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

const (
	udpPayload = 64
	// settleTime is how long a new daemon takes to announce its addresses.
	settleTime = 3 * time.Second
)

// link is a working path from the first host to an iperf3 server on the second.
type link struct {
	*bench
	to      string
	server  process
	daemons []daemon
}

func (b *bench) openLink(to string, daemons ...daemon) *link {
	b.reach(to)
	return &link{bench: b, to: to, daemons: daemons, server: b.startServer("", to)}
}

func (l *link) close() {
	kill(l.server)
	for _, d := range l.daemons {
		d.Signal(syscall.SIGTERM)
	}
	for _, d := range l.daemons {
		_, err := d.Wait(patience)
		l.check(err)
	}
}

// reach waits for an answer, and opens the connections in both directions.
func (b *bench) reach(address string) {
	via := daemonLink
	if strings.HasPrefix(b.setup, "linux") {
		via = b.a.linuxLink
	}
	lab.Eventually(b.t, patience, func() error {
		// Naming the interface keeps an early try off a real host's default route.
		_, err := b.a.Try("ping -n -q -I %s -c 2 -i 0.1 -w 2 %s", via, address)
		return err
	})
}

func (b *bench) startServer(prefix, address string) process {
	server, _ := b.b.start(fmt.Sprintf("%s iperf3 -s -B %s -i 0 --forceflush", prefix, address))
	server.AwaitOutput("listening", patience)
	return server
}

// startBulk starts a TCP stream that outlasts a sample, and gives it time to fill the queues.
func (b *bench) startBulk(to string) process {
	client, _ := b.a.start(fmt.Sprintf("stdbuf -oL iperf3 -c %s -t %d -i 0", to, b.seconds+int(patience.Seconds())))
	client.AwaitOutput("connected to", patience)
	time.Sleep(500 * time.Millisecond)
	return client
}

func (l *link) sampleAll(linkName string) {
	l.sample("ping", func() float64 { return l.ping(20 * time.Millisecond) })
	l.sample("ping-rare", func() float64 {
		const interval = 1200 * time.Millisecond // so that each finds the workers parked
		time.Sleep(interval)
		return l.ping(interval)
	})
	l.sampleTCP("tcp", "")
	l.sampleTCP("streams", "-P 4")
	l.sampleTCP("both-ways", "--bidir")
	l.sample("udp", func() float64 { return l.iperf("udp", fmt.Sprintf("-u -b 0 -l %d", udpPayload)) / 8 / udpPayload })
	l.sample("mtu1500", func() float64 {
		for _, h := range []host{l.a, l.b} {
			mtu := strings.TrimSpace(h.Run("cat /sys/class/net/%s/mtu && ip link set %[1]s mtu 1500", linkName))
			defer undo(l.t, func() { h.Run("ip link set %s mtu %s", linkName, mtu) })()
		}
		rate := l.iperf("mtu1500", "") / 1e6
		if mtu := strings.TrimSpace(l.a.Run("cat /sys/class/net/%s/mtu", linkName)); mtu != "1500" {
			l.t.Fatalf("bench: the MTU of %s went back to %s during the sample", linkName, mtu)
		}
		return rate
	})
	// Last, because the interrupted stream leaves the server busy for a while.
	l.sample("ping-loaded", func() float64 {
		bulk := l.startBulk(l.to)
		rtt := l.ping(50 * time.Millisecond)
		bulk.Signal(syscall.SIGINT)
		if out, _ := bulk.Wait(patience); !strings.Contains(out, "interrupt") {
			l.t.Fatalf("bench: the stream did not last as long as the pings:\n%s", out)
		}
		return rtt
	})
}

func (l *link) sampleTCP(work, flags string) {
	l.sample(work, func() float64 { return l.iperf(work, flags) / 1e6 })
}

// iperf returns the bits per second that were received, in both directions together.
func (l *link) iperf(work, flags string) float64 {
	defer l.startProfiles(work)()
	type sum struct {
		BitsPerSecond float64 `json:"bits_per_second"`
	}
	for attempt := 1; ; attempt++ {
		var report struct {
			Error string
			End   struct {
				Received *sum `json:"sum_received"`
				Reverse  *sum `json:"sum_received_bidir_reverse"`
			}
		}
		out, err := l.a.Try("iperf3 -c %s -t %d -i 0 -J %s", l.to, l.seconds, flags)
		if json.NewDecoder(strings.NewReader(out)).Decode(&report) == nil && report.Error == "" && err == nil {
			end := report.End
			if end.Received == nil || end.Reverse == nil && strings.Contains(flags, "--bidir") {
				l.t.Fatalf("bench: iperf3 %s does not report what was received: install iperf3 3.12 or later", flags)
			}
			if end.Reverse != nil {
				return end.Received.BitsPerSecond + end.Reverse.BitsPerSecond
			}
			return end.Received.BitsPerSecond
		}
		// The server listens anew after each test, and is deaf for a moment.
		if attempt == 3 {
			l.t.Fatalf("bench: iperf3 %s failed: %s (%v)", flags, report.Error, err)
		}
		l.t.Logf("  iperf3 again, after: %s", report.Error)
		time.Sleep(time.Second)
	}
}

var meanRTT = regexp.MustCompile(`min/avg/max\S* = [\d.]+/([\d.]+)/`)

func (l *link) ping(interval time.Duration) (milliseconds float64) {
	const fewest = 4
	count := max(time.Duration(l.seconds)*time.Second/interval, fewest)
	return l.number(meanRTT, l.a.Run("ping -n -q -c %d -i %g %s", int(count), interval.Seconds(), l.to))
}

var sendRate = regexp.MustCompile(`(?m)^\s*65536\s+\d+\s+[\d.]+\s+([\d.]+)`)

// raw measures the link with no IP on it.
func (b *bench) raw() {
	b.sample("send", func() float64 {
		length := fmt.Sprintf("-D %d -f 1", b.seconds+2) // without the first and last second
		if b.remote.hosts == "" {
			// Polling would take a guest's CPU from SoftRoCE, and a run with events cannot be timed.
			const messagesPerSecond = 500
			length = fmt.Sprint("-e -n ", messagesPerSecond*b.seconds)
		}
		command := "stdbuf -oL ib_send_bw -R -F -s 65536 " + length
		server, _ := b.b.start(command)
		server.AwaitOutput("Waiting for client", patience)
		time.Sleep(500 * time.Millisecond) // it says so before it listens
		out := b.a.Run("%s %s", command, b.b.underlay)
		kill(server)
		const megabitsPerMebibyte = 8 * 1.048576
		return b.number(sendRate, out) * megabitsPerMebibyte
	})
}

// idleCPU returns the percentage of a core that a daemon takes while nothing is sent.
func (b *bench) idleCPU(d daemon) float64 {
	spent := func() (nanoseconds float64, when time.Time) {
		for line := range strings.Lines(d.host.Run("cat /proc/%d/task/*/schedstat", d.pid)) {
			nanoseconds += b.number(leadingNumber, line)
		}
		return nanoseconds, time.Now()
	}
	time.Sleep(settleTime)
	before, began := spent()
	time.Sleep(config.Default().Keepalive) // one whole cycle of its timers
	after, ended := spent()
	return 100 * (after - before) / float64(ended.Sub(began))
}

var leadingNumber = regexp.MustCompile(`^(\d+)`)

func (b *bench) kibibytes(d daemon, field string) float64 {
	return b.number(regexp.MustCompile(field+`:\s*(\d+) kB`), d.host.Run("cat /proc/%d/status", d.pid))
}

func (b *bench) status(d daemon) (s status.Status) {
	b.check(json.Unmarshal([]byte(d.host.Run("%s status --json --pid %d", d.binary, d.pid)), &s))
	return s
}

func (b *bench) number(pattern *regexp.Regexp, text string) float64 {
	match := pattern.FindStringSubmatch(text)
	if match == nil {
		b.t.Fatalf("bench: no figure like %v in:\n%s", pattern, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	b.check(err)
	return value
}

// startProfiles profiles the link's daemons, if that was asked for, and returns how to save the results.
func (l *link) startProfiles(work string) (save func()) {
	if !l.profile {
		return func() {}
	}
	var profilers []process
	for _, d := range l.daemons {
		p, _ := d.host.start(fmt.Sprintf("%s profile cpu --pid %d --duration %ds --output %[1]s.pprof", d.binary, d.pid, l.seconds+1))
		profilers = append(profilers, p)
	}
	return func() {
		for i, d := range l.daemons {
			_, err := profilers[i].Wait(patience)
			l.check(err)
			data, err := base64.StdEncoding.DecodeString(d.host.Run("base64 %s.pprof && rm %[1]s.pprof", d.binary))
			l.check(err)
			name := fmt.Sprintf("%s-%s-%s.pprof", l.setup, work, []string{"sender", "receiver"}[i])
			l.check(os.WriteFile(filepath.Join(l.out, name), data, 0o644))
		}
	}
}
