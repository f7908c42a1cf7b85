<?xml version="1.0" encoding="UTF-8"?>
<items>
  <item id="100" name="Copper Coin" name_ru="Медная монета" type="money"/>
  <item id="201" name="Toad Slime" name_ru="Жабья слизь" type="material" price="4"/>
  <item id="202" name="Wisp Ember" name_ru="Болотный уголёк" type="material" price="22"/>
  <item id="203" name="Slate Shell" name_ru="Сланцевый панцирь" type="material" price="35"/>
  <item id="204" name="Healing Draught" name_ru="Целебный отвар" type="potion" price="30">
    <effect stat="hp" add="120"/>
  </item>
  <item id="301" name="Reed Bow" name_ru="Тростниковый лук" type="weapon" price="1800">
    <effect stat="attack" add="24"/>
  </item>
  <item id="302" name="Mason's Hammer" name_ru="Молот каменщика" type="weapon" price="5200">
    <effect stat="attack" add="47"/>
    <effect stat="speed" add="-10"/>
  </item>
  <item id="303" name="Moonstone Ring" name_ru="Кольцо с лунным камнем" type="ring" price="12000">
    <effect stat="defence" add="15"/>
    <effect stat="hp" add="80"/>
  </item>
</items>
