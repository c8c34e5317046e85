package parse

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// durationPart captures one number and its unit, such as the "1h" of "1h30m".
var durationPart = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*([a-zµ]*)\s*`)

// durationUnits has the spellings of each unit, separated by spaces.
var durationUnits = map[time.Duration]string{
	time.Microsecond: "us µs", time.Millisecond: "ms", time.Second: "s sec secs second seconds", time.Minute: "m min mins minute minutes",
	time.Hour: "h hr hrs hour hours", 24 * time.Hour: "d day days", 7 * 24 * time.Hour: "w week weeks",
}

// Duration reads a duration such as "90s", "1h30m", "7 days" or "1.5h". A number alone is seconds. Unlike
// [time.ParseDuration], it takes days, weeks, whole words and spaces, and refuses a negative duration.
func Duration(text string) (time.Duration, error) {
	bad := fmt.Errorf("%q is not a duration such as 90s, 1h30m or 7d", text)
	var total float64
	for rest, first := strings.ToLower(strings.TrimSpace(text)), true; first || rest != ""; first = false {
		m := durationPart.FindStringSubmatch(rest)
		if m == nil {
			return 0, bad
		}
		rest = rest[len(m[0]):]
		if m[2] == "" && first && rest == "" {
			m[2] = "s"
		}
		var unit time.Duration
		for length, names := range durationUnits {
			if slices.Contains(strings.Fields(names), m[2]) {
				unit = length
			}
		}
		number, _ := strconv.ParseFloat(m[1], 64) // too many digits give infinity
		total += number * float64(unit)
		if unit == 0 || total >= math.MaxInt64 {
			return 0, bad
		}
	}
	return time.Duration(math.Round(total)), nil
}
