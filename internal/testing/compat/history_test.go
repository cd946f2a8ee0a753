//go:build release

package compat

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "write the records of the releases")

func TestReleaseRecords(t *testing.T) {
	for _, r := range Releases {
		t.Run(string(r), func(t *testing.T) {
			source := tree(r.Extract(t, string(today(t))))
			p := source.buildProbe(t)
			texts := source.describe(t, p, r)
			for _, subject := range subjects {
				if file := r.file(subject + ".txt"); *update {
					ok(t, os.WriteFile(file, []byte(texts[subject]), 0o644))
				} else if r.record(t, subject) != texts[subject] {
					t.Errorf("%s is not what the release gives: run `make record-release`, and read `git diff`", file)
				}
			}

			for setting := range strings.Lines(texts["defaults"]) {
				key, _, _ := strings.Cut(setting, " ")
				changes := func(line string) bool { return strings.HasPrefix(line, key+" ") && line != setting }
				if !slices.ContainsFunc(strings.SplitAfter(texts["settings"], "\n"), changes) {
					t.Errorf("none of %s changes the default %s", r.file("*.toml"), setting)
				}
			}
		})
	}
}
