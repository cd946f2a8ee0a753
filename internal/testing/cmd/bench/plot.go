package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// plot draws each ratio on a logarithmic axis: a bar from 1 to the median, and a dot for each sample.
func (r report) plot() string {
	const width, left, right, top, rowHeight = 1000, 470, 920, 56, 26
	compared := slices.DeleteFunc(slices.Clone(r.Rows), func(res result) bool { return res.Baseline == nil })
	const least = 1.0 / 16
	low, high := -1.0, 1.0 // the axis, in powers of two
	for _, res := range compared {
		low = min(low, math.Floor(math.Log2(max(least, res.Measured.Min/res.Baseline.Median))))
		high = max(high, math.Ceil(math.Log2(res.Measured.Max/res.Baseline.Median)))
	}
	x := func(ratio float64) float64 { return left + (right-left)*(math.Log2(max(ratio, least))-low)/(high-low) }
	bottom := top + rowHeight*len(compared)

	var svg strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" fill="#222">`, width, bottom+32)
	draw(`<rect width="100%%" height="100%%" fill="white"/>`)
	draw(`<text x="12" y="22" font-size="15" font-weight="bold">ipoibd against Linux's ib_ipoib, in connected mode unless the row says otherwise</text>`)
	draw(`<text x="12" y="41" fill="#555">Bar: ratio of medians. Dot: one sample. For ping and memory, less is better.</text>`)
	for power := low; power <= high; power++ {
		ratio := math.Exp2(power)
		draw(`<path d="M%.1f %dV%d" stroke="#ccc"/>`, x(ratio), top, bottom)
		draw(`<text x="%.1f" y="%d" text-anchor="middle">%g×</text>`, x(ratio), bottom+18, ratio)
	}
	for i, res := range compared {
		y := top + rowHeight*i + rowHeight/2
		draw(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left-12, y+4, html.EscapeString(res.Title))
		draw(`<path d="M%.1f %dH%.1f" stroke="#6baed6" stroke-width="14"/>`, x(1), y, x(res.Ratio))
		for _, sample := range res.Measured.Samples {
			draw(`<circle cx="%.1f" cy="%d" r="2" opacity=".6"/>`, x(sample/res.Baseline.Median), y)
		}
		draw(`<text x="%d" y="%d">%.2f×</text>`, right+16, y+4, res.Ratio)
	}
	draw(`</svg>`)
	return svg.String()
}
