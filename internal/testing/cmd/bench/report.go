package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"ipoibd/internal/testing/lab"
)

type report struct {
	Command string   `json:"command"`
	Machine string   `json:"machine"`
	Rounds  int      `json:"rounds"`
	Seconds int      `json:"sample_seconds"`
	Rows    []result `json:"rows"`
}

type result struct {
	Key      string   `json:"key"`
	Title    string   `json:"title"`
	Unit     string   `json:"unit"`
	Measured summary  `json:"measured"`
	Baseline *summary `json:"baseline,omitempty"`
	Ratio    float64  `json:"ratio,omitempty"` // of the medians
	Target   target   `json:"target,omitzero"`
	Met      *bool    `json:"met,omitempty"`
}

type summary struct {
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Samples []float64 `json:"samples"`
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func summarise(samples []float64) summary {
	return summary{median(samples), slices.Min(samples), slices.Max(samples), samples}
}

// results leaves out the rows that lack samples.
func results(chosen []row, samples map[series][]float64) (all []result) {
	for _, r := range chosen {
		subject, baseline := samples[r.subject], samples[r.baseline]
		if len(subject) == 0 || r.baseline != (series{}) && (len(baseline) == 0 || median(baseline) == 0) {
			continue
		}
		res := result{Key: r.key, Title: r.title, Unit: r.unit, Measured: summarise(subject), Target: r.target}
		judged := res.Measured.Median
		if len(baseline) > 0 {
			res.Baseline = new(summarise(baseline))
			res.Ratio = res.Measured.Median / res.Baseline.Median
			judged = res.Ratio
		}
		if t := r.target; t != (target{}) {
			res.Met = new((t.AtLeast == 0 || judged >= t.AtLeast) && (t.AtMost == 0 || judged <= t.AtMost))
		}
		all = append(all, res)
	}
	return all
}

// figure gives three significant digits, or all those before the point.
func figure(value float64) string {
	decimals := 0
	for size := math.Abs(value); size < 100 && decimals < 2; size *= 10 {
		decimals++
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

func (s summary) String() string {
	return fmt.Sprintf("%s (%s to %s)", figure(s.Median), figure(s.Min), figure(s.Max))
}

func (t target) String() string {
	switch {
	case t.AtLeast != 0 && t.AtMost != 0:
		return fmt.Sprintf("%g to %g", t.AtLeast, t.AtMost)
	case t.AtLeast != 0:
		return fmt.Sprintf("at least %g", t.AtLeast)
	case t.AtMost != 0:
		return fmt.Sprintf("at most %g", t.AtMost)
	}
	return ""
}

// markdown returns a table whose columns line up in a terminal too.
func (r report) markdown() string {
	table := [][]string{{"Work", "Unit", "Median (range)", "Baseline", "Ratio", "Target", "Met"}}
	for _, res := range r.Rows {
		var baseline, ratio, met string
		if res.Baseline != nil {
			baseline, ratio = res.Baseline.String(), fmt.Sprintf("%.2f", res.Ratio)
		}
		if res.Met != nil {
			met = map[bool]string{true: "yes", false: "no"}[*res.Met]
		}
		table = append(table, []string{res.Title, res.Unit, res.Measured.String(), baseline, ratio, res.Target.String(), met})
	}
	widths := make([]int, len(table[0]))
	for _, cells := range table {
		for i, cell := range cells {
			widths[i] = max(widths[i], len(cell))
		}
	}
	var rule []string
	for _, width := range widths {
		rule = append(rule, strings.Repeat("-", width))
	}
	var out strings.Builder
	for _, cells := range slices.Insert(table, 1, rule) {
		for i, cell := range cells {
			fmt.Fprintf(&out, "| %-*s ", widths[i], cell)
		}
		out.WriteString("|\n")
	}
	fmt.Fprintf(&out, "\nThe baseline is Linux's ib_ipoib in connected mode, unless the row names another.\n"+
		"`%s`: %d rounds of %d s on %s.\n", r.Command, r.Rounds, r.Seconds, r.Machine)
	return out.String()
}

func (b *bench) publish(machine string, rounds int) {
	r := report{Command: "make bench", Machine: machine, Rounds: rounds, Seconds: b.seconds, Rows: results(b.chosen, b.samples)}
	if len(r.Rows) == 0 {
		return
	}
	if len(os.Args) > 1 {
		r.Command += " BENCHFLAGS=" + lab.Quote(strings.Join(os.Args[1:], " "))
	}
	data, err := json.MarshalIndent(r, "", "  ")
	b.check(err)
	fmt.Print("\n", r.markdown())
	for name, content := range map[string]string{"bench.md": r.markdown(), "bench.json": string(data) + "\n", "bench.svg": r.plot()} {
		b.check(os.WriteFile(filepath.Join(b.out, name), []byte(content), 0o644))
	}
	b.t.Logf("\nThe table, the JSON and the plot are in %s.", b.out)
	if b.isNoisy() {
		b.t.Logf("The noise is still above 5%%: raise -max-time or -seconds, and leave the machine idle.")
	}
}
