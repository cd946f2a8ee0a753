package compat

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// subjects are the kinds of promise. Each has a record in testdata/COMMIT/SUBJECT.txt.
var subjects = []string{"api", "commands", "settings", "defaults", "status", "metrics", "routes"}

// retired are settings that are still accepted, but on purpose no longer do anything.
var retired = []string{"io-uring"}

// tuning are the settings whose defaults may change.
var tuning = []string{"io-uring", "workers", "memory", "receive-buffers", "busy-poll"}

func (r Release) file(name string) string { return filepath.Join("testdata", string(r), name) }

func (r Release) record(t *testing.T, subject string) string {
	t.Helper()
	text, err := os.ReadFile(r.file(subject + ".txt"))
	if err != nil || len(text) == 0 {
		t.Fatalf("release %s has no record of its %s (%v): run `make record-release`", r, subject, err)
	}
	return string(text)
}

// describe returns what a tree would record on each subject, given the release's configuration files.
func (tr tree) describe(t *testing.T, p probe, r Release) map[string]string {
	t.Helper()
	configurations, err := filepath.Glob(r.file("*.toml"))
	ok(t, err)
	texts := map[string]string{"api": tr.describeAPI(t)}
	for _, subject := range subjects[1:] {
		question := append([]string{subject}, configurations...)
		if subject == "defaults" {
			question = []string{"settings", filepath.Join(t.TempDir(), "empty.toml")}
			ok(t, os.WriteFile(question[1], []byte("# the defaults\n"), 0o600))
		}
		texts[subject], err = p.ask(t, question...)
		ok(t, err)
	}
	return texts
}

// breaks returns what was promised in a record and is no longer so.
func (tr tree) breaks(t *testing.T, subject, recorded, now string) []string {
	t.Helper()
	if subject == "api" {
		return tr.apiBreaks(t, recorded, now)
	}
	facts := strings.Split(now, "\n")
	return slices.DeleteFunc(strings.Split(recorded, "\n"), func(fact string) bool {
		key, _, _ := strings.Cut(fact, " = ")
		return slices.Contains(facts, fact) || subject == "settings" && slices.Contains(retired, key) ||
			subject == "defaults" && slices.Contains(tuning, key)
	})
}

func TestPromisesAreKept(t *testing.T) {
	tr := today(t)
	p := tr.buildProbe(t)
	for _, r := range Releases {
		now := tr.describe(t, p, r)
		for _, subject := range subjects {
			t.Run(string(r)+"/"+subject, func(t *testing.T) {
				if breaks := tr.breaks(t, subject, r.record(t, subject), now[subject]); len(breaks) > 0 {
					t.Errorf("the tree breaks with %s:\n%s", r.file(subject+".txt"), strings.Join(breaks, "\n"))
				}
			})
		}
	}

	t.Run("a key that is gone would be noticed", func(t *testing.T) {
		file := filepath.Join(t.TempDir(), "old.toml")
		ok(t, os.WriteFile(file, []byte("gone = true\n"), 0o600))
		if _, err := p.ask(t, "settings", file); err == nil || !strings.Contains(err.Error(), `unknown key "gone"`) {
			t.Errorf("got %v", err)
		}
	})
}

// TestBreaksAreFound edits the record of the first release as a change to the code would.
func TestBreaksAreFound(t *testing.T) {
	tr := today(t)
	for _, c := range []struct {
		name, subject, old, new string
		want                    string // in the complaint; empty if the change is allowed
	}{
		{"function removed", "api", "func Metrics_Listen(", "func Metrics_Serve(", "Metrics_Listen: removed"},
		{"result changed", "api", "Addr() net.Addr", "Addr() *net.TCPAddr", "Addr: changed"},
		{"method added to an interface", "api", "\tPerPeer() bool", "\tPerPeer() bool\nMore()", "Metrics_Source.More: added"},
		{"field of an internal type removed", "api", "\tUptimeSeconds ", "\tUptime ", "UptimeSeconds: removed"},
		{"internal type moved", "api", "status_", "report_", ""},
		{"field added", "api", "\tLastFailed ", "\tMore int\nLastFailed ", ""},
		{"subcommand removed", "commands", "ipoibd reload\n", "", "ipoibd reload"},
		{"flag renamed", "commands", "--json", "--machine", "status --json bool"},
		{"flag's type changed", "commands", "--duration duration", "--duration int", "--duration duration"},
		{"shorthand reused", "commands", "-o is --output", "-o is --once", "-o is --output"},
		{"flag added", "commands", "ipoibd reload\n", "ipoibd reload\nipoibd reload --wait bool\n", ""},
		{"key means something else", "settings", `keepalive = "1.5s"`, `keepalive = "25m"`, "keepalive"},
		{"default changed", "defaults", `"ipoib0"`, `"ib9"`, "interface"},
		{"default tuned", "defaults", "workers = ", "workers = 1", ""},
		{"field's type changed", "status", ".peers[].mtu integer", ".peers[].mtu string", ".peers[].mtu integer"},
		{"counter renamed", "status", ".no_peer ", ".unknown_peer ", "tx_drops.no_peer"},
		{"metric's type changed", "metrics", "ipoibd_workers gauge", "ipoibd_workers counter", "ipoibd_workers gauge"},
		{"label added", "metrics", "ipoibd_reaps_total{path}", "ipoibd_reaps_total{path,worker}", "ipoibd_reaps_total{path}"},
		{"route removed", "routes", "/healthz answers 200", "/healthz answers 404", "/healthz"},
	} {
		t.Run(c.name, func(t *testing.T) {
			recorded := Releases[0].record(t, c.subject)
			if !strings.Contains(recorded, c.old) {
				t.Fatalf("the record has no %q", c.old)
			}
			got := strings.Join(tr.breaks(t, c.subject, recorded, strings.ReplaceAll(recorded, c.old, c.new)), "\n")
			if (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
				t.Errorf("found %q, want %q", got, c.want)
			}
		})
	}
}

func TestNoTestCodeIsLinked(t *testing.T) {
	linked := strings.Fields(today(t).run(t, "list", "-deps", "./cmd/ipoibd"))
	if !slices.Contains(linked, module+"/datapath") {
		t.Fatalf("these are not the daemon's packages: %q", linked)
	}
	for _, path := range linked {
		if strings.HasPrefix(path+"/", "testing/") || strings.HasPrefix(path+"/", module+"/internal/testing/") {
			t.Errorf("ipoibd links %s", path)
		}
	}
}
