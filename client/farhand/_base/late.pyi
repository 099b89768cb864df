import farhand

xp = farhand
